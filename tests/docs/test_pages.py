"""The examples in the README and the manual run, and print what they say."""

import doctest
import re
import shlex
import subprocess
import tomllib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import graphmgpu as gm
from graphmgpu._cli import main

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted(ROOT.glob("docs/*.md"))
WITH_EXAMPLES = [page.name for page in PAGES if re.search("```(pycon|sh|yaml)", page.read_text())]
FOR_NEWCOMERS = "tutorial.md", "coming-from.md"


@pytest.fixture(autouse=True)
def _in_a_folder_like_the_clone(tmp_path, monkeypatch):
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def follow(line):
    """Runs a line for the shell, but only checks one that would install something."""
    program, *words = shlex.split(line, comments=True)
    if program == "pip":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert re.fullmatch(r"install \.(\[\w+\])?", " ".join(words))
        assert set(re.findall(r"\[(\w+)\]", line)) <= project["optional-dependencies"].keys()
    elif program == "make":
        subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True)
    elif program == "graphmgpu":
        done = CliRunner().invoke(main, words)
        assert done.exit_code == 0, done.stderr
        if printed := line.partition("# prints ")[2]:
            assert done.stdout.split() == printed.split(" and ")
    else:
        subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_page(name):
    """A page's commands may use the files that its Python has written."""
    page = ROOT / "docs" / name
    if ".plot(" in page.read_text():
        pytest.importorskip("matplotlib")
    names = {"__name__": "__main__"} | ({} if name in FOR_NEWCOMERS else {"gm": gm, "np": np})
    text = re.sub(r"^```.*", "", page.read_text(), flags=re.MULTILINE)  # line numbers stay
    if not find_spec("torch"):  # it is too large for CI, and NumPy has the same calls
        text = text.replace(">>> import torch", ">>> import numpy as torch")
    examples = doctest.DocTestParser().get_doctest(text, names, name, str(page), 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples)
    assert attempted >= len(blocks(page, "pycon"))
    assert not failed
    for line in "".join(blocks(page, "sh")).splitlines():
        follow(line)
    for settings in blocks(page, "yaml"):
        Path("example.yaml").write_text(settings)
        is_machine = "hardware:" in settings
        command = "explain matmul --size 4096 --machine" if is_machine else "cluster check"
        follow(f"graphmgpu {command} example.yaml")


def test_no_example_is_left_out():
    """tests/drivers/test_worked_examples.py runs the Python of design.md."""
    for page in PAGES:
        languages = set(re.findall(r"```(\w+)", page.read_text()))
        assert languages <= ({"python"} if page.name == "design.md" else {"pycon", "sh", "yaml"})


def test_the_commands_in_the_readme():
    """Its program runs in tests/cli/test_programs.py, with the package installed elsewhere."""
    for line in "".join(blocks(ROOT / "README.md", "sh")).splitlines():
        follow(line)
    np.testing.assert_array_equal(np.load("c.npy").ravel(), [4, 38])


def test_the_readme_lists_every_page():
    only_in_the_site = {"index.md", "CONTRIBUTING.md", "CHANGELOG.md"}
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text(), re.M)
    assert set(listed) == {page.name for page in PAGES} - only_in_the_site
