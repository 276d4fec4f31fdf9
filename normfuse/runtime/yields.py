"""Sets the yield hint inside long runs of fp32 arithmetic, in compiled machine code.

A warp scheduler stays with one warp until it stalls, and fp32 arithmetic never does. An epilogue
can so keep the other warpgroup from issuing its next WGMMA until the tensor cores run dry. No
source construct asks for a yield. The hint only moves the scheduler, so results cannot change.
DeepGEMM's notes on interleaving FFMA pointed to it.
"""

import struct

from normfuse.runtime import cubin

_LONGEST_RUN = 2

# An instruction is two 64-bit words. The opcode is in the first and the scheduling in the second.
_OPCODE_MASK = 0x1FF
_FP32_OPCODES = (0x020, 0x021, 0x023)  # FMUL, FADD, FFMA
_STALL_SHIFT = 41
_KEEP_WARP = 1 << 45
_OPERAND_REUSE = 0xF << 58  # Meaningless across a change of warp, and invalid beside a yield.


def add_yields(host_object: bytes) -> bytes:
    """Returns `host_object`, with yields among the instructions that would not stall."""
    patched = bytearray(host_object)
    for section in cubin.instructions(host_object):
        run = 0
        for offset in section:
            operation, control = struct.unpack_from("<QQ", patched, offset)
            keeps_warp = control & _KEEP_WARP and (control >> _STALL_SHIFT) & 0xF == 1
            run = run + 1 if keeps_warp else 0
            if run >= _LONGEST_RUN and operation & _OPCODE_MASK in _FP32_OPCODES:
                struct.pack_into(
                    "<Q", patched, offset + 8, control & ~(_KEEP_WARP | _OPERAND_REUSE)
                )
                run = 0
    return bytes(patched)
