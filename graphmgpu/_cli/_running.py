"""What all job commands do first: read the files, and refuse what cannot be computed."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from graphmgpu._cli._job import PICTURES, CommandJob, Files
from graphmgpu._cli._loading import loading
from graphmgpu._cli._workers import own_gpu, workers_for
from graphmgpu._imports import import_arrays
from graphmgpu.cluster._reading import read as read_settings
from graphmgpu.files._places import check_target
from graphmgpu.files._problems import listed, made_dense
from graphmgpu.files._replacing import check_place
from graphmgpu.runtime.device._process import start_cuda


def run(
    files: Files,
    build: Callable[[Any, Any], CommandJob],
    square: bool,
    dense: bool | Callable[[Any], bool] = False,
    same_rows: bool = False,
    names: Sequence[str] = (),
) -> None:
    """`square` and `dense` are about A. B has a row for each column of A, unless `same_rows`.
    `names` are those of the results, if the job has several.
    """
    # All that can be refused without workers is refused before they start.
    source, output = read_settings(files.config), None if files.output == "-" else files.output
    if output:
        check_target(output, names)
    elif names:
        raise ValueError(f"the results {listed(names)} need a file; add -o FILE.zarr, .h5 or .npz")
    if files.profile:
        _check_profile(Path(files.profile), files)
    a, _, commas = files.read(files.a, files.columns)
    b = files.read(files.b, files.b_columns, commas).array if files.b is not None else None
    turn_a, turn_b = _orientation(a.shape, None if b is None else b.shape, files, square, same_rows)
    if dense(a) if callable(dense) else dense:
        a = made_dense(a, files.a)
    b = made_dense(b, files.b)

    # CUDA starts beside the imports that are left, which take longer.
    if gpu := own_gpu(source, [a] if b is None else [a, b]):
        start_cuda()
    with loading():
        from graphmgpu._cli._computing import compute

        import_arrays()

    def turned(a: Any, b: Any) -> CommandJob:
        return build(a.T if turn_a else a, b.T if turn_b and b is not None else b)

    compute(files, output, workers_for(source, gpu), turned, a, b)


def _check_profile(path: Path, files: Files) -> None:
    if path.suffix.lower() not in (".json", *PICTURES):
        raise ValueError(f"{path}: --profile writes .json, {', '.join(PICTURES)}; use one of those")
    if path.suffix.lower() in PICTURES and not find_spec("matplotlib"):
        raise ValueError(f"{path}: a picture needs matplotlib; install graphmgpu's extra plot")
    if files.config and path.resolve() == Path(files.config).resolve():
        raise ValueError(f"{path}: --profile would replace the settings; name another file")
    check_place(path)


def _orientation(
    a: tuple[int, ...], b: tuple[int, ...] | None, files: Files, square: bool, same_rows: bool
) -> tuple[bool, bool]:
    """Whether to transpose each. A lone row or column is turned if it does not fit as it is."""
    for name, shape in (files.a, a), (files.b, a if b is None else b):
        if not shape or ((square or same_rows) and len(shape) > 2):
            raise ValueError(f"{name} has shape {shape}; give a vector or a matrix")
    if square and (len(a) != 2 or a[0] != a[1]):
        raise ValueError(f"{files.a} has shape {a}; give a square matrix")
    if not b:
        return False, False
    inner = b[-2] if len(b) > 1 else b[0]
    rows, turned = (a[0], (1, inner)) if same_rows else (a[-1], (inner, 1))
    if rows == inner:
        return False, False
    if b == (1, rows):
        return False, True
    if a == turned:
        return True, False
    raise ValueError(
        f"the shapes do not match: {files.a} is {a} and {files.b} is {b}, "
        f"which should have {rows} rows"
    )
