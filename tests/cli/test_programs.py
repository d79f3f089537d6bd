"""The command line, the installed package, and the programs in graphs/."""

import os
import re
import runpy
import subprocess
import sys
import warnings

import pytest
import scipy.io
from click.testing import CliRunner
from sparse_helpers import grid

from graphmgpu import _demo
from graphmgpu._cli import main


def run(*command, cwd, **environment):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_and_the_demo_run_when_installed_elsewhere(source, repository, tmp_path):
    if source == "wheel":
        run(
            sys.executable,
            "-m",
            "build",
            "--wheel",
            "--no-isolation",
            "-o",
            tmp_path,
            cwd=repository,
        )
        (package,) = tmp_path.glob("*.whl")
    elif subprocess.run(["git", "rev-parse", "HEAD"], cwd=repository).returncode == 0:
        package = f"git+{repository.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    site = tmp_path / "site"
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"
    run(*pip, "--target", site, package, cwd=tmp_path)
    kernels = [{p.name for p in root.glob("graphmgpu/**/*.cu*")} for root in (site, repository)]
    assert kernels[0] == kernels[1] != set()

    path = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    (example,) = re.findall(r"```python\n(.*?)```", (repository / "README.md").read_text(), re.S)
    (tmp_path / "example.py").write_text(f"{example}    print(gm.__file__, gm.__version__)\n")
    printed = run(sys.executable, "example.py", cwd=tmp_path, PYTHONPATH=path).split()
    (metadata,) = site.glob("graphmgpu-*.dist-info")
    assert printed[:2] == ["True", str(site / "graphmgpu/__init__.py")]
    assert metadata.name == f"graphmgpu-{printed[2]}.dist-info"
    output = run(site / "bin/graphmgpu", "demo", "--size", "600", cwd=tmp_path, PYTHONPATH=path)
    assert re.match(r"\d+ workers? on .*n = 600", output)
    assert re.findall(r"^(\w+) .*FLOP/s +error \d\.\de-1[4-7]$", output, re.MULTILINE) == [
        "matmul",
        "solve_triangular",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--config", "none.yaml"], "none.yaml: cannot be read"), (["--size", "0"], "--size")],
)
def test_bad_input_is_one_line_and_status_2(arguments, message):
    result = CliRunner().invoke(main, ["demo", *arguments])
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


@pytest.mark.host
def test_the_demo_fails_on_a_wrong_result(monkeypatch, tmp_path):
    (tmp_path / "one.yaml").write_text("{backend: cpu, workers: 1}")
    right = _demo.matmul
    monkeypatch.setattr(_demo, "matmul", lambda a, b: right(b, a))
    result = CliRunner().invoke(main, ["demo", "--size", "50", "--config", tmp_path / "one.yaml"])
    assert result.exit_code == 1
    assert "matmul gave a wrong result" in result.stderr


@pytest.mark.host
def test_the_topology_command(repository):
    result = CliRunner().invoke(main, ["topology", "--config", repository / "deploy/cpu.yaml"])
    assert result.exit_code == 0
    assert re.search(r"^0 +1 +shared memory +[\d.]+ GB/s +the tiles are in", result.stdout, re.M)


@pytest.fixture
def program(repository, tmp_path, monkeypatch, capsys):
    """Runs a program of graphs/ in this process, as a new one spends most of its time importing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(repository / "graphs")

    def program(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "starting CPU workers")
            runpy.run_path(str(repository / "graphs" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return program


@pytest.mark.parametrize(
    "name", ["matmul", "tall_product", "solve_triangular", "narrow_solve", "map_batches"]
)
def test_graph_programs(name, program, tmp_path):
    pytest.importorskip("matplotlib")
    program(name, "--workers", "2")
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_gaussian_process(program, tmp_path):
    """It checks itself against SciPy."""
    pytest.importorskip("matplotlib")
    output = program("gaussian_process", "--points", "1500")
    assert -500 < float(output.split()[-1]) < -300
    assert (tmp_path / "gaussian_process.png").read_bytes().startswith(b"\x89PNG")


def test_principal_components(program, tmp_path):
    """Its simulated samples lie in four groups, whose centres span three dimensions."""
    pytest.importorskip("matplotlib")
    output = program("pca")
    shares = [float(share) for share in re.findall(r"([\d.]+)%", output)]
    assert shares[2] > 10 * shares[3]
    assert (tmp_path / "pca.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "needs", "printed"),
    [
        ("kernel_ridge", "sklearn", "R² = 0.9"),
        ("relationship_matrix", "zarr", "mean diagonal 1.0"),
        ("mixed_model", "zarr", "heritability 0.6"),
    ],
)
def test_programs_that_check_themselves(program, name, needs, printed):
    pytest.importorskip(needs)
    assert printed in program(name)


def test_preconditioned_cg(program, tmp_path):
    scipy.io.mmwrite(tmp_path / "grid.mtx", grid(30), symmetry="symmetric")
    output = program("preconditioned_cg", "grid.mtx")
    assert float(re.fullmatch(r"n = 900: relative residual (.*) after .* s\n", output)[1]) <= 1e-8


@pytest.mark.host
def test_a_script_without_a_main_guard_is_told_to_add_one(tmp_path):
    (tmp_path / "script.py").write_text("import graphmgpu\ngraphmgpu.Cluster({'backend': 'cpu'})")
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.returncode == 1
    assert 'under `if __name__ == "__main__":`' in done.stderr.splitlines()[-1]
