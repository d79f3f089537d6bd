"""Lets NVRTC precompile CuPy's headers, which halves the time that each small kernel takes.

CuPy's own setting for that writes to the current folder, and fails where it cannot. NVRTC reads
only the files that it has made in the same process, so they are not kept for later runs.
"""

from contextlib import suppress
from functools import cache
from typing import Any

from cupy.cuda import compiler, nvrtc
from distributed.diskutils import WorkDir, WorkSpace

from graphmgpu.backends._user_cache import folder

_FIRST_NVRTC = 12, 8


@cache
def _room() -> WorkDir:
    """It is removed when this process ends, or after a crash by the next one that compiles."""
    folder().mkdir(0o700, parents=True, exist_ok=True)
    room: WorkDir = WorkSpace(str(folder() / "headers")).new_work_dir(prefix="of-process-")
    return room


def precompile_headers() -> None:
    plainly = compiler._compile_using_nvrtc_no_warning

    def with_headers(source: str, options: tuple[str, ...] = (), *rest: Any, **more: Any) -> Any:
        if nvrtc.getVersion() >= _FIRST_NVRTC:
            with suppress(OSError, compiler.CompileException):  # as on a full disk
                own = "--pch", f"--pch-dir={_room().dir_path}"
                return plainly(source, (*options, *own), *rest, **more)
        return plainly(source, options, *rest, **more)

    compiler._compile_using_nvrtc_no_warning = with_headers
