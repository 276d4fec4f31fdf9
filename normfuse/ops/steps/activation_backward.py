"""This is an activation's backward, as one kernel where PyTorch would launch several."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from normfuse.extend import registry
from normfuse.kernels.rowwise.tensors import ActivationBackwardTensors
from normfuse.launch import rowwise
from normfuse.launch.devices import reason_for_torch
from normfuse.ops.dispatch.observers import PLAIN_TENSORS
from normfuse.ops.dispatch.registration import RegisteredOp
from normfuse.reference import activations as reference
from normfuse.reference.activations import GATED

_ONE_LAUNCH_IN_PYTORCH = frozenset(reference.POINTWISE) - {"relu2"}


class Arguments(NamedTuple):
    grad: Tensor
    inputs: list[Tensor]
    """There is one, or a gated pair."""
    activation: str


def activation_backward(
    activation: str, grads: Sequence[Tensor | None], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    """Takes a gradient for each output, as a matrix. The identity needs no `inputs`."""
    # Traced, the formula is better: Inductor fuses it with the sums for the biases.
    is_eager = all(type(each) in PLAIN_TENSORS for each in inputs)
    if activation in _ONE_LAUNCH_IN_PYTORCH or not is_eager:
        return reference.activate_backward(registry.activation_of(activation), grads, inputs)
    groups = [list(inputs)] if activation in GATED else [[each] for each in inputs]
    found: list[Tensor | None] = []
    for grad, group in zip(grads, groups, strict=True):
        found += [None] * len(group) if grad is None else _op(Arguments(grad, group, activation))
    return found


def _fake(arguments: Arguments) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in arguments.inputs]


def _implementation(arguments: Arguments) -> list[Tensor]:
    grad, inputs, name = arguments.grad, arguments.inputs, arguments.activation
    if not grad.numel() or reason_for_torch(grad.device, grad.dtype):
        found = reference.activate_backward(registry.activation_of(name), [grad], inputs)
        return [each.contiguous() for each in found if each is not None]
    outputs = _fake(arguments)
    (first, *second), (grad_first, *grad_second) = inputs, outputs
    tensors = ActivationBackwardTensors(
        grad, first, next(iter(second), None), grad_first, next(iter(grad_second), None)
    )
    rowwise.activation_backward(tensors, registry.activation_of(GATED.get(name, name)))
    return outputs


_op = RegisteredOp("activation_backward", Arguments, _implementation, _fake)
