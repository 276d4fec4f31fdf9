"""`F.dropout` inside a function, whose bits come from the kernel's own generator."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import normfuse
from examples import epilogues
from normfuse.protocol.philox import philox
from normfuse.reference import random_bits
from tests.support import harness
from tests.support.programs.function_checks import check_accuracy, results
from tests.support.programs.functions import arguments_for


def dropped(p, chance=0.25):
    return F.dropout(p * p + 1, chance)


def inputs(device, function=lambda p: dropped(p)):
    return arguments_for(function, device, width=520, rows=(4, 250))


def correlation(first, second):
    """Returns it in standard deviations of what independent masks would give."""
    a, b = (each.flatten().double() for each in (first, second))
    return abs(float(torch.corrcoef(torch.stack([a, b]))[0, 1])) * math.sqrt(len(a))


def test_the_generator_gives_its_authors_known_answers():
    words = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0]
    *counter, low, high = map(torch.tensor, words)
    found = philox(counter, (low, high), random_bits.multiply, random_bits.add, rounds=10)
    assert list(map(int, found)) == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize("chance", [0.02, 0.1, 0.5, 0.9])
def test_it_keeps_the_right_share_and_scales_it(chance, device, programs):
    arguments = inputs(device) | {"fusion": dropped}
    y = normfuse.gemm(**arguments, chance=chance)
    kept, whole = y != 0, normfuse.gemm(**arguments, chance=0.0)
    deviation = math.sqrt(chance * (1 - chance))
    for dims in ((0, 1, 2), (0, 1), (2,)):
        shares = kept.double().mean(dims)
        assert (shares - (1 - chance)).abs().max() < 5.5 * deviation / math.sqrt(
            y.numel() / shares.numel()
        )
    torch.testing.assert_close(y[kept], whole[kept] / (1 - chance))
    assert programs()[0].find("keep")


def test_masks_are_independent_and_follow_the_seed(device, programs):
    arguments = inputs(device, lambda p: (dropped(p), dropped(p)))
    torch.manual_seed(5)
    (first, beside), (second, _) = (normfuse.gemm(**arguments) for _ in range(2))
    torch.manual_seed(5)
    assert torch.equal(normfuse.gemm(**arguments)[0], first) and programs()
    mask = (first != 0).flatten(0, 1)
    assert correlation(mask, second != 0) < 4.5 and correlation(mask, beside != 0) < 4.5
    for step in (1, 2, 8, 16, 32, 64, 128):
        assert correlation(mask[step:], mask[:-step]) < 4.5
        assert correlation(mask[:, step:], mask[:, :-step]) < 4.5


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "wrap", [lambda call: call, lambda call: partial(checkpoint, call, use_reentrant=False)]
)
def test_backward_uses_the_same_mask(wrap, device, programs):
    arguments = epilogues.make_arguments(epilogues.dropout_add_norm, device, 333, 136, 520)

    def call(fusion, mask=None, **given):
        torch.manual_seed(7)
        return wrap(normfuse.gemm)(given.pop("x"), **given, fusion=epilogues.dropout_add_norm)

    torch.manual_seed(7)
    mask = normfuse.gemm(arguments["x"], arguments["weight"], fusion=partial(dropped, chance=0.1))

    def with_that_mask(product, bias, residual, gain, shift, mask):
        z = residual + (product + bias) * mask / 0.9
        return F.layer_norm(z, z.shape[-1:], gain, shift), z

    check_accuracy(arguments | {"fusion": with_that_mask, "mask": mask != 0}, call)
    assert programs()


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
def test_it_does_under_torch_compile_too(checkpointed, device, programs):
    def call(x, weight, fusion, tile):
        config = normfuse.GemmConfig(128, 128) if harness.has_kernels(x) else None
        run = partial(normfuse.gemm, fusion=fusion, tile=tile, config=config)
        return checkpoint(run, x, weight, use_reentrant=False) if checkpointed else run(x, weight)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True)
    arguments = inputs(device, lambda p, tile: F.dropout(p * p + tile.exp(), 0.25))
    (y, *_, grad), (again, *_) = (results(compiled, arguments) for _ in range(2))
    assert torch.equal(y != 0, grad != 0) and correlation(y != 0, again != 0) < 4.5
    assert programs()[0].find("keep")


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_a_new_mask(launches):
    arguments, graph = inputs("cuda"), torch.cuda.CUDAGraph()
    normfuse.gemm(**arguments)
    with torch.cuda.graph(graph):
        y = normfuse.gemm(**arguments)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(y != 0)
    assert correlation(*masks) < 4.5 and [each.name for each in launches] == ["Function"] * 2


def test_a_module_in_eval_mode_drops_nothing(device, programs):
    dropout = torch.nn.Dropout(0.5, inplace=True)
    arguments = inputs(device, lambda p: dropout(p * p + 1))
    assert not normfuse.gemm(**arguments).all()
    dropout.eval()
    assert normfuse.gemm(**arguments).all() and len(programs()) == 2
