"""CSV and its relatives, as people save them."""

import bz2
import gzip

import numpy as np
import pytest

import graphmgpu as gm

M = np.array([[1.5, -2.25, 3.0], [4.0, 1000.0, 0.125]])
CLEAN = "1.5,-2.25,3.0\n4.0,1000.0,0.125\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
ONE, TWO = CLEAN.split()
EIGHTHS = [[5.125, 1.375], [7.625, 8.125], [-3.25, 2.875]]


@pytest.fixture
def load(tmp_path):
    def load(content, name="m.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return gm.load(tmp_path / name, **options).compute(scheduler="sync")

    return load


QUIET = {
    "commas": CLEAN,
    "commas and spaces": CLEAN.replace(",", " , "),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "commas and tabs": CLEAN.replace(",", ",\t"),
    "spaces": "  1.5   -2.25 3\n  4 \t1e3 .125  \n",
    "tabs, and a space for one": CLEAN.replace(",", "\t").replace("\t1000", " 1000"),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "decimal commas and spaces": GERMAN.replace(";", " "),
    "decimal commas in quotes": '"1,5","-2,25",3\n4,1000,"0,125"\n',
    "quotes": '"1.5","-2.25","3"\n"4","1000","0.125"\n',
    "quotes after commas and tabs": '"1.5",\t"-2.25",\t"3"\n"4",\t"1000",\t"0.125"\n',
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "blank rows": f"\n\n{ONE}\n,,\n \n{TWO}\n\n,,\n",
    "Fortran": "1.5D+00 -2.25d0 3.\n+4.0D0 1.0D+03 1.25D-01\n",
    "typeset": CLEAN.replace("-", "\N{MINUS SIGN}").replace("3.0", "3.0\xa0"),
}
NOTED = {
    "title": f"Stiffness matrix\n\n{CLEAN}",
    "title with numbers": f"Run 7, 2 x 3\n{CLEAN}",
    "empty columns": f",{ONE},,\n,{TWO},,\n",
    "padded title": f"Results;;\n;;\n{GERMAN}",
    "title in Latin-1": f"Größe\n{CLEAN}".encode("latin-1"),
    "header": f"x,y,z\n{CLEAN}",
    "header with commas": f"a, in m;b, in s;c\n{GERMAN}",
    "title and header": f"Results\nx y z\n{CLEAN.replace(',', ' ')}",
    "Excel's sep": f"sep=;\n{GERMAN}",
    "comments": f"# made by savetxt\n{ONE}\n# 1,2,3\n{TWO}\n",
    "pandas": f",0,1,2\n0,{ONE}\n1,{TWO}\n",
    "pandas with names": f",x,y,z\nfirst row,{ONE}\n2020-01-01,{TWO}\n",
    "pandas in German": ";0;1;2\n0;1,5;-2,25;3,0\n1;4,0;1000,0;0,125\n",
    "pandas with spaces": f" 0 1 2\n0,{ONE}\n1,{TWO}\n".replace(",", " "),
    "pandas with a named index": f"id,x,y,z\n0,{ONE}\n1,{TWO}\n",
    "pandas' index alone": f"0,{ONE}\n1,{TWO}\n",
    "R": f'"","V1","V2","V3"\n"1",{ONE}\n"2",{TWO}\n',
    "R's table": f'"V1","V2","V3"\n"1",{ONE}\n"2",{TWO}\n'.replace(",", " "),
    "labels and an empty column": f",x,y,z,\na,{ONE},\nb,{TWO},\n",
    "labels like comments": f",x,% y,# z\n# kids,{ONE}\n# a comment\n% urban,{TWO}\n",
    "a label of two lines": f',x,y,"z\nin m"\na,{ONE}\n"b\n# B",{TWO}\n',
    "a stray quote in a comment": f'# say "when\n{CLEAN}'.replace(",", " "),
    "two levels of integer labels": f",,x,y,z\n7,0,{ONE}\n7,1,{TWO}\n",
    "two levels of words": f"land,town,x,y,z\na,b,{ONE}\na,c,{TWO}\n",
    "two levels of columns": f"sort,a,a,b\npart,x,y,x\nplace,,,\nnorth,{ONE}\nsouth,{TWO}\n",
    "numbers as labels": f",17,4,23\n23,{ONE}\n4,{TWO}\n",
    "years above the columns": f"land,1990,2000,2010\nnorth,{ONE}\nsouth,{TWO}\n",
    "R's numbers as names": f'"1","2","3"\n{CLEAN}',
    "some of R's rows": f'"V1","V2","V3"\n"4",{ONE}\n"9",{TWO}\n'.replace(",", " "),
    "R's rows with no header": f'"4",{ONE}\n"9",{TWO}\n',
    "a row of empty cells": f"{ONE}\n,,\n{TWO}\n",
    "Octave": "# Created by Octave 9\n# name: M\n# type: matrix\n# rows: 2\n# columns: 3\n"
    + CLEAN.replace(",", " "),
    "tabs, and numbers in labels": f"\tx m\ty\tz\nrow 1,{ONE}\nrow 2,{TWO}\n".replace(",", "\t"),
    "commas and tabs, and labels": f"id,x,y,z\nQ1 2000,{ONE}\nQ2 2000,{TWO}\n".replace(",", ",\t"),
    "commas and spaces, and a title": f'A "b" c\n"",x,y,z\n"a",{ONE}\n"b",{TWO}'.replace(",", ", "),
    "dates with points": "Tag;x;y;z\n13.01.2020;{}\n1.2.2020;{}\n".format(*GERMAN.split()),
    "labels": f"name,x,y,z\nnorth,{ONE}\nsouth,{TWO}\n",
}


@pytest.mark.parametrize("name", ["m.csv", "M.TXT", "m.tsv"])
@pytest.mark.parametrize("form", QUIET | NOTED)
def test_every_form_gives_the_same_matrix(load, capsys, form, name):
    np.testing.assert_array_equal(load((QUIET | NOTED)[form], name), M, strict=True)
    out, said = capsys.readouterr()
    assert (out, said.count(f"{name}: skipped"), bool(said)) == ("", *[form in NOTED] * 2)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1.5\n2\n3\n", [1.5, 2, 3]),
        ("1.5,2,3\n", [1.5, 2, 3]),
        ('Title\n""\nb\n1.5\n2\n3\n', [1.5, 2, 3]),
        ("b\n1.5\n2\n3\n", [1.5, 2, 3]),
        (",0\n0,1.5\n1,2.0\n2,3.0\n", [1.5, 2, 3]),
        ("1,5;2;3\n", [1.5, 2, 3]),
        ("1,05\n2\n3\n", [1.05, 2, 3]),
        ("1,5\n-0,5\n3,5\n", [1.5, -0.5, 3.5]),
        ("7\n", [[7]]),
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("0,1,2\n3,4,5\n", [[0, 1, 2], [3, 4, 5]]),
        ("0,1\n1,0\n", [[0, 1], [1, 0]]),
        ("0,1\n1.5,2.5\n3.5,4.5\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("nan,-Inf\nNaN,infinity\n", [[np.nan, -np.inf], [np.nan, np.inf]]),
        (" (1+2j) (3-1e2j)\n1+2i -4J\n", [[1 + 2j, 3 - 100j], [1 + 2j, -4j]]),
        ('"","a","b"\n"1",NA,2\n"2",3,NA\n', [[np.nan, 2], [3, np.nan]]),
        ("NA,EU\n1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("1,125;2,375\n", [1.125, 2.375]),
        (f"{2**53 + 1},-1\n", [2**53 + 1, -1]),
    ],
)
def test_vectors_and_other_numbers(load, content, expected):
    np.testing.assert_array_equal(load(content), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: the file has no numbers"),
        ("a,b\nc,d\n", "line 1: there are no numbers"),
        ("1,2,3\n4,5\n6,7,8\n", "line 2: it has 2 cells, and line 1 has 3"),
        ("1,2\n3,4,5\n6,7,8\n", "line 2: it has 3 cells, and line 1 has 2"),
        ("1 2 3\r\r4 5 6\r7 8", "line 4: it has 2 cells"),
        ("1,2,3\n4,,6\n", "line 2: column 2 is empty"),
        ("1\t\t3\n\t5\t6\n", "line 1: column 2 is empty"),
        ("1,2,3\n4,5,\n", "line 2: column 3 is empty"),
        (",2,3\n4,5,6\n7,8,9\n", "line 1: column 1 is empty"),
        ("x,y,z\n1,2,\n4,5,\n", "line 2: column 3 is empty"),
        ('1\n""\n3\n', "line 2: column 1 is empty"),
        ("1,2,x\n4,5,6\n", "line 1: 'x' in column 3 is not a number"),
        ("1.x\n2\n3\n", "line 1: '1.x' in column 1"),
        ("NA,NA\n1,2\n", "line 1: 'NA' in column 1"),
        ("#N/A,2\n1,2\n", "line 1: '#N/A' in column 1"),
        ("a,1,2\nb,3,4\n", "line 1: 'a' in column 1 .*set index"),
        ("1,2\n3,4\nTotal,6\n", "line 3: 'Total'"),
        ("1,2\n3,4e", "line 2: '4e'"),
        ("1+2j,(2.5)\n", r"line 1: '\(2.5\)' in column 2"),
        ("1;2\n50%;4\n", "line 2: '50%'"),
        ("1 000;2\n3;4\n", "line 1: '1 000'"),
        ("1,5;2\n3.5;4\n", r"line 2: numbers have both '\.' \(line 2\) and ','"),
        ("1.234,5;2\n3;4\n", "line 1: "),
        ('"1,234",2\n3,"45,000"\n', "line 1: each comma.*decimals or thousands"),
        ("1,5\n2\n3,25\n", "line 2: it has 1 cell.*set decimal"),
        ("0,1\n1.5,2.5\n", "line 1: the first row counts up.*set header"),
        ("0\n1.5\n2.5\n", "line 1: the first row counts up.*set header"),
        ("0,1.5\n1,2.5\n", "line 1: the first column counts up.*set index"),
        (",x,y\na,,2.5\nb,3.5,4.5\n", "line 2: column 2 is empty; write 0 or nan there$"),
        (",x,y\na,,\nb,3.5,4.5\n", "line 2: column 2 is empty"),
        (',x,y\n"a,1,2\n"b",3,4\n', "line 2: a quote is opened"),
        ("# Created by Octave\n# name: S\n# type: sparse matrix\n1 1 2\n", "line 3: .*save -v7"),
        ("# Created by Octave\n# name: a\n1 2\n# name: b\n3 4\n", "line 4: .*save -ascii"),
        (b"PK\x03\x04\x14\x00\x06\x00", "line 1: this is not text"),
        ("1.5,2.5\n" * 300_000 + "3.5,x\n", "line 300001: 'x'"),
    ],
    ids=lambda text: repr(text[:20]),
)
def test_a_broken_or_ambiguous_table_is_refused(load, content, message):
    with pytest.raises(ValueError, match=rf"m\.csv, {message}"):
        load(content)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("1,5\n2\n", {"decimal": ","}, [1.5, 2]),
        ("1,234\t2\n", {"decimal": ","}, [1.234, 2]),
        ("0,1\n1.5,2.5\n", {"header": True}, [1.5, 2.5]),
        ("0,1\n1.5,2.5\n", {"header": False}, [[0, 1], [1.5, 2.5]]),
        ("0,1.5\n1,2.5\n", {"index": False}, [[0, 1.5], [1, 2.5]]),
        ("a,1,2\nb,3,4\n", {"index": True}, [[1, 2], [3, 4]]),
        ("1,2,3\n", {"squeeze": False}, [[1, 2, 3]]),
    ],
)
def test_options_settle_a_doubt(load, content, options, expected):
    np.testing.assert_array_equal(load(content, **options), expected)


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("1,5\n2,5\n3,5\n", "two columns of integers"),
        ("1e400,inf\n", "beyond the range"),
        (",x,y\na,0.1,2\nb,0.2,-2\nTotal,0.3,0\n", "the last row is the sum"),
    ],
)
def test_a_reading_that_may_surprise_is_said(load, capsys, content, note):
    load(content)
    assert note in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "option", "expected"),
    [
        ("1990,2000\n1.5,2.5\n3.5,4.5\n", {"header": True}, [[1.5, 2.5], [3.5, 4.5]]),
        ("0,1,2\n7,5,6\n", {"header": True}, [7, 5, 6]),
        ("Title\n1990,2000,2010\n7,5,6\n", {"header": 2}, [7, 5, 6]),
        ("a,a\n1,2\n1.5,2.5\n", {"header": 2}, [1.5, 2.5]),
        (",7,3\n4,5,6\n9,8,1\n", {"header": True}, [[5, 6], [8, 1]]),
        ("id,x\n17,5\n4,6\n", {"index": True}, [5, 6]),
        ("time,x\n0.5,5.5\n1.0,2.5\n1.5,3.5\n", {"index": True}, [5.5, 2.5, 3.5]),
        ("land,year,x\na,1990,1.5\na,2000,2.5\n", {"index": 2}, [1.5, 2.5]),
        ("x y\n4 1.5 2\n9 3 4\n", {"index": True}, [[1.5, 2], [3, 4]]),
        ("417,123\n-5,16\n7,-8\n", {"header": True}, [[-5, 16], [7, -8]]),
        ("417,5,6\n123,-7,8\n", {"index": True}, [[5, 6], [-7, 8]]),
        ("0.1,0.5\n5.125,1.375\n7.625,8.125\n-3.25,2.875\n", {"header": True}, EIGHTHS),
        ("0.1,0.5\n5,1\n7,8\n3,2\n", {"header": True}, [[5, 1], [7, 8], [3, 2]]),
        (
            "7,7,9\n0.5,1.5,0.5\n2.5,3.5,4.5\n8.5,5.5,6.5\n",
            {"header": 2},
            [[2.5, 3.5, 4.5], [8.5, 5.5, 6.5]],
        ),
        (",d,x\na,0.5,7.5\na,0.1,2.5\nb,0.5,3.5\n", {"index": 2}, [7.5, 2.5, 3.5]),
        ("1,5e-02\n2,5e-01\n3,5e+00\n", {"decimal": ","}, [0.015, 0.25, 3.5]),
        ("x\n1,5\n2,5\n", {"decimal": ","}, [1.5, 2.5]),
        ("1.200;35\n7;-12.500\n", {"thousands": "."}, [[1200, 35], [7, -12500]]),
        ("1.200.000;3,5\n7;1.000,25\n", {"thousands": "."}, [[1200000, 3.5], [7, 1000.25]]),
        ('"1,200",35\n7,"-12,500"\n', {"thousands": ","}, [[1200, 35], [7, -12500]]),
        ('"1,200",3.5\n7,8\n', {"thousands": ","}, [[1200, 3.5], [7, 8]]),
        ('x,y\n"1,200.5",3\n"12,34,567",8\n', {"thousands": ","}, [[1200.5, 3], [1234567, 8]]),
        ("1,200\n35\n", {"thousands": ","}, [1200, 35]),
        ("x;y\n1\xa0200,5;3\n2\u202f000;8\n", {"thousands": " "}, [[1200.5, 3], [2000, 8]]),
        ("1\xa0200,5;3\n7;8\n".encode("latin-1"), {"thousands": " "}, [[1200.5, 3], [7, 8]]),
        ("1'200.5;3\n7;8\n", {"thousands": "'"}, [[1200.5, 3], [7, 8]]),
    ],
)
def test_a_message_names_the_option_that_gives_the_matrix(load, capsys, content, option, expected):
    try:
        load(content)
        said = capsys.readouterr().err
    except ValueError as error:
        said = str(error)
    ((name, value),) = option.items()
    assert f"set {name}={value!r} (--{name}" in said
    np.testing.assert_array_equal(load(content, **option), expected)


@pytest.mark.parametrize("shape", [(6, 6), (10, 30), (30, 10), (100, 6)])
def test_ordinary_numbers_get_no_note(load, capsys, shape):
    rng = np.random.default_rng(0)
    integers = (rng.integers(*span, shape) for span in [(0, 2), (0, 10), (0, 1000), (-999, 9999)])
    for a in rng.normal(0, 50, shape).round(2), rng.lognormal(4, 2, shape).astype(int), *integers:
        np.testing.assert_array_equal(load("\n".join(",".join(map(str, x)) for x in a)), a)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"thousands": "."}, ValueError, "line 1: a number's decimal mark is not ','"),
        ({"thousands": "_"}, ValueError, "thousands must be one of"),
        ({"thousands": ",", "decimal": ","}, ValueError, "must differ"),
        ({"header": "yes"}, TypeError, "header must be True, False or a count"),
        ({"index": -1}, TypeError, "index must be True, False or a count"),
        ({"header": 2}, ValueError, "there are no numbers below"),
        ({"index": 3}, ValueError, "there are no numbers beside"),
    ],
)
def test_an_option_that_does_not_fit(load, options, error, message):
    with pytest.raises(error, match=message):
        load(CLEAN, **options)


def test_a_wide_and_long_table_with_labels(load):
    a = np.random.default_rng(0).standard_normal((300, 400))
    lines = [["land", *range(1700, 2100)], *([f"#{at}", *row] for at, row in enumerate(a.tolist()))]
    np.testing.assert_array_equal(load("\n".join(",".join(map(str, x)) for x in lines)), a)


@pytest.mark.parametrize(("name", "module"), [("m.csv.gz", gzip), ("M.TSV.BZ2", bz2)])
def test_a_compressed_table(load, name, module):
    packed = module.compress(NOTED["pandas"].encode("utf-16"))
    np.testing.assert_array_equal(load(packed, name), M)
    for damaged in packed[:-5], packed[:20] + bytes(9) + packed[29:], CLEAN:
        with pytest.raises(ValueError, match=f"{name}: it is damaged"):
            load(damaged, name)


LONG = 2**53 + 1


@pytest.mark.parametrize(
    ("content", "line", "column"),
    [
        (f"1.5,2.5\n3.5,{LONG}\n", 2, 2),
        (f'a;b\n1,5;2,5\n\n" -{LONG} ";2,5\n', 4, 1),
        (f"1,{LONG}\n2,nan\n", 1, 2),
        (f"1+2j,{LONG}\n2j,1j\n", 1, 2),
        (f"-1,{2**63 + 1}\n", 1, 2),
        (f"{2**64 + 1}\n", 1, 1),
        ("0.5,1700000000123457000\n", 1, 2),
        (f"1,{LONG}\n" + "1,2\n" * 5000 + "1,2.5\n", 1, 2),
        ("1,2.5\n" * 5000 + f"1,{LONG}\n", 5001, 2),
    ],
    ids=range(9),
)
def test_an_integer_that_float64_would_round_is_refused(load, content, line, column):
    with pytest.raises(ValueError, match=rf"line {line}: float64 would round .* column {column};"):
        load(content)


def test_long_numbers_that_load(load):
    table = f"id,x,y\n{LONG},0.5,1.5\n{LONG + 2},2.5,3.5\n"
    with pytest.raises(ValueError, match=r"picked alone.*set columns=\[1,2\]"):
        load(table, index=False)
    assert load(table, columns=[1, 2]).tolist() == [[0.5, 1.5], [2.5, 3.5]]
    assert load(table, index=True).tolist() == [[0.5, 1.5], [2.5, 3.5]]
    assert load(table, columns=["id"]).tolist() == [LONG, LONG + 2]
    floats = ["0.5", str(2**60), f"{LONG}.0", f"0.{LONG}", f"{LONG}e3", str(10**23)]
    assert load(",".join(floats)).tolist() == [*map(float, floats)]
