"""This is the on-disk store of compiled kernels.

An entry is one file: a line that describes the kernel, its object code, and the SHA-256 of both.
Writers rename a finished file into place and readers check the digest, so the store needs no lock
and survives any crash.
"""

import functools
import hashlib
import importlib.metadata
import os
import platform
import re
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_DIGEST_BYTES = hashlib.sha256().digest_size
_ENTRY = re.compile(r"normfuse-[0-9a-f]{32}\.kernel")
_PARTIAL = re.compile(r"normfuse-[0-9a-f]{32}\.[0-9a-f]{32}\.partial")
_LONGEST_WRITE_SECONDS = 60


class Entry(NamedTuple):
    path: Path
    size: int
    description: str


class NoFolder(OSError):
    """The cache's folder lies under a home directory that is not known."""


class NotStored(UserWarning):
    """A kernel could not be written to the cache."""


def directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "normfuse")
    folder = Path(os.environ.get("NORMFUSE_CACHE_DIR") or default)
    try:
        return folder.expanduser()
    except RuntimeError:
        raise NoFolder(f"there is no home directory for {folder}") from None


def source_digest(package: Path) -> str:
    """Returns a digest of all the source that can shape a kernel."""
    digest = hashlib.sha256()
    patterns = "fusion.py", "protocol/*.py", "program/*.py", "kernels/**/*.py", "runtime/*.py"
    for path in sorted(path for pattern in patterns for path in package.glob(pattern)):
        digest.update(repr((path.relative_to(package).as_posix(), path.read_bytes())).encode())
    return digest.hexdigest()


@functools.cache
def installation() -> tuple[str, ...]:
    """Returns what every entry depends on, besides its own description."""
    launcher = platform.machine(), importlib.metadata.version("apache-tvm-ffi")
    return source_digest(Path(__file__).parent.parent), *launcher


def fingerprint(*description: object) -> str:
    """Returns the key for a kernel, given values whose `repr` describes it in full."""
    return hashlib.sha256(repr((description, installation())).encode()).hexdigest()[:32]


def path_of(key: str) -> Path:
    return directory() / f"normfuse-{key}.kernel"


def is_missing_and_storable(key: str) -> bool:
    try:
        directory().mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(directory(), os.W_OK) and not path_of(key).exists()


def fetch(key: str, description: str, build: Callable[[], bytes]) -> bytes:
    """Returns the code of the entry `key`, which is built if it is missing or damaged."""
    with suppress(NoFolder):
        if (content := _read(path_of(key))) is not None:
            return content.partition(b"\n")[2]
    code = build()
    content = " ".join(description.split()).encode() + b"\n" + code
    try:
        write_atomically(path_of(key), content + hashlib.sha256(content).digest())
    except OSError as error:
        warnings.warn(
            f"normfuse cannot write to its kernel cache ({error}), so every process will compile"
            " again. Set NORMFUSE_CACHE_DIR to a writable folder.",
            NotStored,
            stacklevel=2,
        )
    return code


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError:
        with suppress(OSError):
            partial.unlink()
        raise


def entries() -> Iterator[Entry]:
    """Yields the files that are this store's. The folder may hold others, which are not."""
    folder = directory()
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        with suppress(FileNotFoundError):  # Another process may be clearing it.
            if path.is_file() and (description := _describe(path)):
                yield Entry(path, path.stat().st_size, description)


def _describe(path: Path) -> str | None:
    if _ENTRY.fullmatch(path.name):
        content = _read(path)
        return "(damaged)" if content is None else content.partition(b"\n")[0].decode()
    if _PARTIAL.fullmatch(path.name):
        is_abandoned = time.time() - path.stat().st_mtime > _LONGEST_WRITE_SECONDS
        return "(an unfinished write)" if is_abandoned else None
    return None


def _read(entry: Path) -> bytes | None:
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    content, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None
