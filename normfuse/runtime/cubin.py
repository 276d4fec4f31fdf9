"""Reads the GPU's ELF image, the *cubin*, that a compiled object holds. It needs no DSL."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_ELF_MAGIC = b"\x7fELF"
_CUDA_MACHINE = 190
_EXECUTABLE_FLAG = 0x4
_INFO_SECTION = 0x70000000
_SIZED_RECORD = 4
_FRAME_SIZE = 0x11


class _Section(NamedTuple):
    kind: int
    flags: int
    offsets: range
    """They are within the host's object."""


def extract(host_object: bytes) -> bytes:
    start = _find(host_object)
    programs, sections = struct.unpack_from("<QQ", host_object, start + 32)
    sizes = struct.unpack_from("<HHHH", host_object, start + 54)
    end = max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
    return host_object[start : start + end]


def instructions(host_object: bytes) -> Iterator[range]:
    """Yields the offsets of the instructions in each executable section."""
    return (s.offsets[::16] for s in _sections(host_object) if s.flags & _EXECUTABLE_FLAG)


def stack_bytes(host_object: bytes) -> int:
    """Returns the largest frame of local memory, for each thread, among the kernels."""
    frames = [0]
    for section in (s for s in _sections(host_object) if s.kind == _INFO_SECTION):
        offset = section.offsets.start
        while offset in section.offsets:
            form, attribute, size = struct.unpack_from("<BBH", host_object, offset)
            if attribute == _FRAME_SIZE:
                frames += struct.unpack_from("<I", host_object, offset + 8)
            offset += 4 + size * (form == _SIZED_RECORD)
    return max(frames)


def _find(host_object: bytes) -> int:
    start = 0
    while (start := host_object.find(_ELF_MAGIC, start + 1)) > 0:
        if struct.unpack_from("<H", host_object, start + 18)[0] == _CUDA_MACHINE:
            return start
    raise RuntimeError("the compiled object holds no uncompressed cubin")


def _sections(host_object: bytes) -> Iterator[_Section]:
    start = _find(host_object)
    (table,) = struct.unpack_from("<Q", host_object, start + 40)
    header_bytes, headers = struct.unpack_from("<HH", host_object, start + 58)
    for index in range(headers):
        header = start + table + index * header_bytes
        kind, flags, _, offset, size = struct.unpack_from("<IQQQQ", host_object, header + 4)
        yield _Section(kind, flags, range(start + offset, start + offset + size))
