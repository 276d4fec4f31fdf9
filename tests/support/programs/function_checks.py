"""Holds `gemm` with a function to what the call means, in its outputs and all its gradients."""

import torch
from torch.utils._pytree import tree_map_only

import normfuse
from tests.support import harness
from tests.support.programs.functions import plainly


def results(call, arguments, dtype=None, trains=True, frozen=("fixed",), losses=None, draws=1):
    """Returns the outputs, and then the gradients of a fixed loss, or of several, stacked.

    Eager's error in a single number may be tiny by luck, so it takes several to compare errors.
    """

    def leaf(name, tensor):
        if not tensor.is_floating_point():
            return tensor
        return tensor.detach().to(dtype).requires_grad_(trains and name not in frozen)

    given = {
        name: tree_map_only(torch.Tensor, lambda t, name=name: leaf(name, t), value)
        for name, value in arguments.items()
    }
    outputs = harness.tensors_in(call(**given))
    used = [out for i, out in enumerate(outputs) if out.requires_grad and i in (losses or [i])]
    if not used:
        return outputs
    generator = torch.Generator().manual_seed(1)
    leaves = [tensor for tensor in harness.tensors_in(given) if tensor.requires_grad]

    def gradients():
        incoming = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in used]
        with torch.autocast(used[0].device.type, enabled=False):
            return torch.autograd.grad(used, leaves, incoming, draws > 1, allow_unused=True)

    if draws == 1:
        return [*outputs, *gradients()]
    by_leaf = zip(*(gradients() for _ in range(draws)), strict=True)
    return [*outputs, *(None if each[0] is None else torch.stack(each) for each in by_leaf)]


def _pairs(actual, *others):
    for index, (ours, theirs, *rest) in enumerate(zip(actual, *others, strict=True)):
        assert (ours is None) == (theirs is None), index
        if ours is not None:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), index
            assert ours.requires_grad == theirs.requires_grad, index
            yield index, *(torch.atleast_1d(each.detach()) for each in (ours, theirs, *rest))


def check_exactly(arguments, call=normfuse.gemm, **options):
    """It is for fp32 inputs, where a slip cannot hide in the rounding."""
    found, expected = (results(each, arguments, **options) for each in (call, plainly))
    for index, ours, theirs in _pairs(found, expected):
        size = max(theirs.double().norm(), 1)  # Terms of about that size may cancel.
        assert (ours.double() - theirs.double()).norm() <= 1e-4 * size, index


def check_accuracy(arguments, call=normfuse.gemm, **options):
    originals = [tensor.clone() for tensor in harness.tensors_in(arguments)]
    found, eager = (results(each, arguments, **options) for each in (call, plainly))
    exact = results(plainly, arguments, torch.float64, **options)
    for index, ours, theirs, truth in _pairs(found, eager, exact):
        if ours.dtype == torch.bool:
            assert torch.equal(ours, truth), index
        else:
            harness.assert_accurate(ours, theirs, truth.double(), f"result {index}")
    assert all(map(torch.equal, harness.tensors_in(arguments), originals))
