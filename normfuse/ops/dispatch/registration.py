"""Defines an op in `torch.ops.normfuse` from its record of arguments, and calls it."""

import typing
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from normfuse.compat.torch_private import OpOverload
from normfuse.ops.dispatch.observers import is_unobserved
from normfuse.ops.dispatch.records import RecordLayout, flat_values, schema_type, tensors_in
from normfuse.ops.dispatch.scripts import scripted

Arguments = TypeVar("Arguments", bound=tuple[object, ...])
Outputs = TypeVar("Outputs")

library = torch.library.Library("normfuse", "DEF")
implementations: dict[OpOverload, Callable[..., object]] = {}


class RegisteredOp(Generic[Arguments, Outputs]):
    """It is a torch op that takes and returns records. It costs less than a `custom_op`.

    The outputs are a tensor, a list of tensors, or a NamedTuple of those. A schema has no place for
    `None`, so an output that is left out passes through the dispatcher as an empty tensor.
    """

    def __init__(
        self,
        name: str,
        arguments: type[Arguments],
        implementation: Callable[[Arguments], Outputs],
        fake: Callable[[Arguments], Outputs],
    ) -> None:
        self.layout, self.implementation = RecordLayout(arguments), implementation
        self.differentiable: Callable[[Arguments], Outputs] | None = None
        returned = typing.get_type_hints(implementation)["return"]
        self._outputs = returned if hasattr(returned, "_fields") else None
        listed = ", ".join(map(str, self.layout.arguments))
        library.define(f"{name}({listed}) -> {_returns(returned)}")

        flat_implementation = self._on_flat_values(implementation)
        library.impl(name, scripted(flat_implementation), "CompositeExplicitAutograd")
        torch.library.register_fake(f"normfuse::{name}", self._on_flat_values(fake), lib=library)
        self.overload: OpOverload = getattr(torch.ops.normfuse, name).default
        implementations[self.overload] = flat_implementation

    def __call__(self, arguments: Arguments) -> Outputs:
        """Skips the dispatcher, and its microseconds, where nothing would notice."""
        if not torch.compiler.is_compiling():
            tensors = tensors_in(arguments)
            if is_unobserved(tensors):
                if not any_needs_grad(tensors):
                    return self.implementation(arguments)
                if self.differentiable is not None:
                    return self.differentiable(arguments)
        return self.named_outputs(self.overload(*flat_values(arguments)))

    def named_outputs(self, flat: Any) -> Outputs:
        outputs: Outputs = flat if self._outputs is None else self._outputs(*flat)
        return outputs

    def _on_flat_values(self, function: Callable[[Arguments], Outputs]) -> Callable[..., object]:
        types = [each.type for each in self.layout.arguments]
        lists = [place for place, kind in enumerate(types) if kind.endswith("[]")]

        def flat_function(*given: Any) -> object:
            values = list(given)
            for place in lists:  # AOTInductor's runtime passes `None` for an empty list.
                if place < len(values) and values[place] is None:
                    values[place] = []
            outputs = function(self.layout.unpack(values))
            if not isinstance(outputs, tuple):
                return outputs
            like = values[types.index("Tensor")]
            return tuple([like.new_empty(0) if output is None else output for output in outputs])

        return flat_function


def _returns(returned: type) -> str:
    if not hasattr(returned, "_fields"):
        return schema_type(returned)
    hints = typing.get_type_hints(returned).values()
    return f"({', '.join(schema_type(hint).removesuffix('?') for hint in hints)})"


def needs_grad(values: Iterable[object]) -> bool:
    """Tells whether autograd would record a call with these tensors, or records of them."""
    return torch.is_grad_enabled() and any_needs_grad(tensors_in(values))


def any_needs_grad(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return False


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)
