"""What is slow to make and the same in each run, kept in the user's cache folder.

A file starts with the checksum of the rest. One that is missing, damaged or too old is made again,
and a folder that cannot be written costs only that time.
"""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

_CHECKSUM_BYTES = 16


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "graphmgpu")


def cached(kind: str, key: object, make: Callable[[], bytes], lasting: float = math.inf) -> bytes:
    """The `repr` of `key` holds all that the bytes depend on."""
    path = folder() / f"{kind}-{xxh3_128_hexdigest(repr(key).encode())}"
    with suppress(OSError):
        stored, age = path.read_bytes(), time.time() - path.stat().st_mtime
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == xxh3_128_digest(content) and abs(age) < lasting:
            return content
    content = make()
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.write_bytes(xxh3_128_digest(content) + content)  # half of it would count as damaged
    return content
