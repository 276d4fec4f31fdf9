"""The on-disk store of compiled kernels.

An entry is one file: the object code, followed by its SHA-256. Writers rename a finished file into
place and readers check the digest, so the store needs no lock and survives any crash.
"""

import functools
import hashlib
import importlib.metadata
import os
import platform
import tempfile
import uuid
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

Loaded = TypeVar("Loaded")

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("NORMFUSE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "normfuse"


def source_digest(package: Path) -> str:
    """A digest of all the source that can shape a kernel."""
    digest = hashlib.sha256()
    for path in [package / "config.py", *sorted(package.glob("kernels/**/*.py"))]:
        digest.update(repr((path.relative_to(package).as_posix(), path.read_bytes())).encode())
    return digest.hexdigest()


def processor() -> str:
    """The DSL compiles a kernel's launcher for this CPU, with instructions that others may lack."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return platform.machine()


@functools.cache
def toolchain() -> tuple[str, ...]:
    """What every entry depends on, besides its own description."""
    versions = map(importlib.metadata.version, ("nvidia-cutlass-dsl", "apache-tvm-ffi"))
    return source_digest(Path(__file__).parent), processor(), *versions


def fingerprint(*description: object) -> str:
    """The key for a kernel, given values whose `repr` describes it in full."""
    return hashlib.sha256(repr((description, toolchain())).encode()).hexdigest()[:32]


def fetch(key: str, build: Callable[[], bytes], load: Callable[[Path], Loaded]) -> Loaded:
    """Load the entry `key`, building it first if it is missing or damaged."""
    entry = directory() / f"{key}.o"
    code = _read(entry)
    if code is None:
        code = build()
        _write(entry, code)
    # A private copy: another process may replace or delete the entry at any moment.
    with tempfile.TemporaryDirectory(prefix="normfuse-") as folder:
        copy = Path(folder, entry.name)
        copy.write_bytes(code)
        return load(copy)


def _read(entry: Path) -> bytes | None:
    try:
        content = entry.read_bytes()
    except OSError:
        return None
    code, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _write(entry: Path, code: bytes) -> None:
    partial = entry.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(code + hashlib.sha256(code).digest())
        partial.replace(entry)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        warnings.warn(
            f"normfuse cannot write to its kernel cache {entry.parent} ({error.strerror}), so every"
            " process will compile again. Set NORMFUSE_CACHE_DIR to a writable folder.",
            stacklevel=2,
        )
