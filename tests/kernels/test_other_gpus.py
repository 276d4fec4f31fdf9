"""The kernels compile for each of the other architectures, within its registers and its memory."""

import itertools
import re
import struct

import pytest
import torch

from normfuse import GemmConfig
from normfuse.kernels.sm80.spec import Sm80GemmSpec
from normfuse.protocol.platform import PORTABLE
from normfuse.runtime import compiling, cubin
from tests.kernels.test_machine_code import sass_of
from tests.support import covering_set as cover
from tests.support.architectures import in_hopper_s_place

TALL, WIDE = GemmConfig(256, 128, pingpong=False), GemmConfig(128, 192, pingpong=False)
HOPPER_S_OWN = re.compile(r"\b(HGMMA|UTMA\w+|UCGABAR\w*|SYNCS|STSM|ACQBULK|USETMAXREG)\b")


def with_large_tiles():
    for width in (120, 248, 1016):
        for options in cover.FORWARD_BYTES:
            yield cover.forward_epilogue(262144, 1024, width, options, None)
        for options in cover.BACKWARD_BYTES:
            yield cover.backward_epilogue(262144, 1024, width, options, None)
    for norm, config in itertools.product(("rms", "layer"), (TALL, WIDE)):
        yield cover.projection((761, 184), config, norm, "gelu")
        yield cover.projection((760, 760), config, norm, "swiglu", torch.float16)


COVERED = [
    *with_large_tiles(),
    *(cover.other_layout(1000, is_transposed) for is_transposed in (True, False)),
    *(cover.forward_epilogue(262144, 1024, 1001, each, None) for each in ("residual", "fp32")),
    *itertools.chain.from_iterable(map(cover.rowwise_kernels, (100, 1001, 8192))),
    cover.unfold(),
    cover.activation_backward("geglu", 264),
    *cover.functions(),
]
# The source is the same for all, so each of the others takes a different quarter.
CASES = [("sm_80", covered) for covered in COVERED]
CASES += zip(itertools.cycle(sorted(PORTABLE.keys() - {"sm_80"})), COVERED)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "covered"), CASES, ids=str)
def test_it_fits_and_has_none_of_hopper_s_instructions(architecture, covered, capfd):
    with in_hopper_s_place(architecture):
        spec = covered._replace(expected=None).spec()
    code = compiling.compile_object(spec)
    assert not cubin.stack_bytes(code), spec
    (flags,) = struct.unpack_from("<I", cubin.extract(code), 48)
    assert f"sm_{flags >> 8 & 0xFF}" == architecture
    sass = sass_of(code)
    assert not HOPPER_S_OWN.search(sass) and "warning" not in capfd.readouterr().err
    if isinstance(spec, Sm80GemmSpec):
        assert spec.shared_bytes(spec.buffers) <= PORTABLE[architecture].shared_bytes
        assert "LDGSTS" in sass and ("HMMA" in sass or spec.ks == (8,))
