"""Gives a registered op its backward, with the saved values and the gradients going by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from normfuse.ops.dispatch.nodes import Forward, Taped, apply, function_named, prepare
from normfuse.ops.dispatch.records import flat_values, tensors_in
from normfuse.ops.dispatch.registration import Arguments, Outputs, RegisteredOp, library
from normfuse.ops.dispatch.stowing import stow, unstow

Saved = TypeVar("Saved")

Gradients: TypeAlias = Mapping[str, Tensor | Sequence[Tensor | None] | None]
"""They go by the names in the op's schema. An argument that is left out gets none."""


class Tape(NamedTuple, Generic[Saved]):
    """This is what an op leaves for its backward."""

    saved: Saved
    """Its tensors, in NamedTuples and lists at any depth, go through `save_for_backward`."""
    frozen: Sequence[Tensor | None] = ()
    """These outputs must not require a gradient."""


def register_backward(
    op: RegisteredOp[Arguments, Outputs],
    save: Callable[[Arguments, Outputs], Tape[Saved]],
    backward: Callable[[Saved, Outputs], Gradients],
) -> None:
    """`backward` gets the outputs' gradients in the outputs' form, with `None` for unused ones.

    It is not called if all are unused.
    """
    rule = _Rule(op, save, backward)
    _register_with_dispatcher(rule)
    op.differentiable = _bypassing_dispatcher(rule)


@dataclass(frozen=True)
class _Rule(Generic[Arguments, Outputs, Saved]):
    """This is an op's derivative, which is the same through the dispatcher and around it."""

    op: RegisteredOp[Arguments, Outputs]
    save: Callable[[Arguments, Outputs], Tape[Saved]]
    backward: Callable[[Saved, Outputs], Gradients]

    def gradients(self, saved: Saved, grads: Outputs) -> Gradients:
        # Checked up front: a gradient penalty would otherwise lose this op's share in silence.
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{self.op.overload.name()} got create_graph=True, but has no double backward; only"
                " first-order gradients are allowed"
            )
        if not tensors_in([grads]):
            return {}
        found = self.backward(saved, grads)
        assert found.keys() <= set(self.op.layout.names), "a gradient is for no argument"
        return found


def _register_with_dispatcher(rule: _Rule[Arguments, Outputs, Saved]) -> None:
    op = rule.op

    def setup(ctx: Any, inputs: Sequence[object], output: object) -> None:
        tape = rule.save(op.layout.unpack(inputs), op.named_outputs(output))
        ctx.saved, tensors = stow(tape.saved)
        prepare(ctx, tensors, tensors_in(tape.frozen))
        ctx.no_gradients = list(map(_no_gradient, inputs))

    def backward(ctx: Any, *grads: object) -> tuple[object, ...]:
        only, *others = grads
        saved = unstow(ctx.saved, ctx.saved_tensors)
        found = rule.gradients(saved, op.named_outputs(grads if others else only))
        # The dispatcher drops trailing arguments that have their default values.
        passed = op.layout.names[: len(ctx.needs_input_grad)]
        return tuple(map(found.get, passed, ctx.no_gradients))

    torch.library.register_autograd(op.overload, backward, setup_context=setup, lib=library)


def _bypassing_dispatcher(rule: _Rule[Arguments, Outputs, Saved]) -> Callable[[Arguments], Outputs]:
    """The dispatcher's autograd wrapper would add a third to the host's time for a step."""
    op, function = rule.op, function_named(rule.op.overload.name())

    def forward(stowed: object, *tensors: Tensor) -> Taped:
        arguments = unstow(stowed, tensors)
        outputs = op.implementation(arguments)
        tape = rule.save(arguments, outputs)
        (saved_form, saved), (outputs_form, returned) = stow(tape.saved), stow(outputs)
        named = zip(op.layout.names, flat_values(arguments), strict=True)
        inputs = {name: _no_gradient(value) for name, value in named if _holds_tensors(value)}

        def backward(
            grads: Sequence[Tensor | None], saved: Sequence[Tensor]
        ) -> list[Tensor | None]:
            found = rule.gradients(unstow(saved_form, saved), unstow(outputs_form, grads))
            flat: list[Tensor | None] = []
            for name, nothing in inputs.items():
                gradient = found.get(name, nothing)
                flat += gradient if isinstance(gradient, Sequence) else [gradient]
            return flat

        return Taped(outputs_form, returned, saved, tensors_in(tape.frozen), backward)

    def call(arguments: Arguments) -> Outputs:
        stowed, tensors = stow(arguments)
        form, *returned = apply(function, Forward(partial(forward, stowed)), *tensors)
        outputs: Outputs = unstow(form, returned)
        return outputs

    return call


def check_prepared_for_backward(flag: str, value: bool) -> None:
    """This guards callers of `torch.ops.normfuse`. The public functions set the flag themselves."""
    if not value:
        raise RuntimeError(f"{flag} is False; it must be True when gradients are needed")


def is_trained(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def gradient_dtype(tensor: Tensor | None) -> torch.dtype | None:
    """Returns the dtype of the tensor's gradient, or `None` if it needs none."""
    return tensor.dtype if tensor is not None and tensor.requires_grad else None


def _holds_tensors(value: object) -> bool:
    if isinstance(value, list):
        return bool(tensors_in(value))
    return value is not None and isinstance(value, Tensor)


def _no_gradient(value: object) -> list[None] | None:
    """Autograd wants a list for a list of tensors, and takes an empty list for one."""
    if isinstance(value, list) and all(isinstance(item, Tensor) for item in value):
        return [None] * len(value)
    return None
