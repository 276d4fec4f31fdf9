"""An op's schema, its unpacking and the order of its gradients all follow from its record."""

from typing import Annotated, NamedTuple

import pytest
import torch
from torch import Tensor

from normfuse.ops.dispatch.autograd import Tape, register_backward
from normfuse.ops.dispatch.records import Renamed
from normfuse.ops.dispatch.registration import RegisteredOp


class Terms(NamedTuple):
    tensors: list[Tensor]
    shift: Tensor | None


class Arguments(NamedTuple):
    x: Tensor
    terms: Annotated[Terms, Renamed(shift="bias")]
    scale: float = 2.0


class Outputs(NamedTuple):
    total: Tensor
    absent: Tensor | None


def forward(arguments: Arguments) -> Outputs:
    x, (tensors, shift), scale = arguments
    return Outputs(scale * x * x + sum(tensors) + (0 if shift is None else 3 * shift), None)


def backward(saved, grads):
    found = {"tensors": [grads.total] * len(saved.terms.tensors)}
    if saved.terms.shift is not None:
        found["bias"] = 3 * grads.total
    return found | {"x": 2 * saved.scale * saved.x * grads.total}


OP = RegisteredOp("test_record", Arguments, forward, forward)
register_backward(OP, lambda arguments, outputs: Tape(arguments, [outputs.absent]), backward)


def test_the_schema():
    arguments = "Tensor x, Tensor[] tensors, Tensor? bias, float scale=2."
    assert str(OP.overload._schema) == f"normfuse::test_record({arguments}) -> (Tensor, Tensor)"


def test_a_caller_from_before_an_option_gets_its_default():
    total, absent = OP.overload(torch.ones(2), [], None)
    assert total.tolist() == [2, 2] and absent.shape == (0,)


@pytest.mark.parametrize("scale", [2.0, 5.0])
@pytest.mark.parametrize("count", [0, 2])
def test_each_gradient_reaches_its_argument(count, scale):
    def call(x, shift, *tensors):
        return OP(Arguments(x, Terms(list(tensors), shift), scale)).total

    leaves = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2 + count)]
    assert torch.autograd.gradcheck(call, leaves)
