"""The `mma.sync` main loop's results, on a GPU and on the emulator. `--arch` runs many more."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map_only

import normfuse
from examples import epilogues
from normfuse import GemmConfig
from normfuse.kernels.sm80.spec import Sm80GemmSpec
from tests.support import calls, harness
from tests.support.architectures import in_hopper_s_place
from tests.support.harness import AFFINE, EVERYTHING, check
from tests.support.programs.function_checks import check_accuracy

TALL = GemmConfig(256, 128, pingpong=False)


@pytest.fixture(params=["sm_80", "sm_89"], autouse=True)
def architecture(request, place, launches):
    """Their shared memory gives stages of different depths."""
    with in_hopper_s_place(request.param):
        yield
    gemms = [launch.spec for launch in launches if launch.config]
    assert gemms and all(isinstance(spec, Sm80GemmSpec) for spec in gemms)
    assert {launch.spec.platform.architecture for launch in launches} == {request.param}


@pytest.mark.parametrize(
    ("k", "width", "config"), [(200, 264, TALL), (20, 99, GemmConfig(64, 96))], ids=str
)
def test_a_norm_after_it(place, k, width, config):
    arguments = harness.linear_norm_inputs(place, 1100, k, width, extras=EVERYTHING)
    check(normfuse.linear_norm, arguments | {"norm": "layer"}, config=config)


@pytest.mark.parametrize(
    ("norm", "activation", "config"),
    [("rms", "swiglu", TALL), ("layer", None, GemmConfig(64, 64))],
    ids=str,
)
def test_a_norm_before_it(place, norm, activation, config):
    extras = AFFINE if norm == "layer" else ["norm_weight"]
    arguments = harness.norm_linear_inputs(place, 700, 168, (72, 72), extras=extras)
    arguments |= {"norm": norm, "activation": activation}
    check(normfuse.norm_linear, arguments, config=config, backward="NormBackward")


def test_transposed_operands_in_fp16(place):
    arguments = harness.linear_norm_inputs(place, 336, 72, 168, torch.float16)
    arguments = tree_map_only(torch.Tensor, harness.transposed, arguments)
    check(normfuse.linear_norm, arguments, config=GemmConfig(128, 96, pingpong=False))


def test_a_chain(place):
    check(*calls.chain_call(place), backward="NormBackward")


def test_a_function(place):
    arguments = epilogues.make_arguments(epilogues.layer_scale_norm, place, 600, 72, 136)
    check_accuracy(arguments, partial(normfuse.gemm, config=GemmConfig(128, 64, pingpong=False)))
