"""Takes in a user's fusion or activation: checks it once, and finds its key on every call.

Dynamo traces all of this, and so guards on each field.
"""

from typing import Any

import torch

from normfuse.compat.torch_private import constant, on_real_tensors
from normfuse.extend import registry
from normfuse.extend.code_digest import CodeDigest
from normfuse.protocol.activation import Activation
from normfuse.protocol.declarations import check_fusion
from normfuse.protocol.fusion import Fusion
from normfuse.reference import activations

_keys: dict[tuple[object, str], str] = {}


def key_of(instance: Fusion | Activation) -> str:
    return _key(_describe(instance, ""))


@constant
def is_key(name: str) -> bool:
    """The backend hands keys that it finds in a graph back to the ops."""
    return registry.is_current(registry.full_key(name))


def _describe(value: Any, place: str) -> object:
    if isinstance(value, (Fusion, Activation)):
        cls, names = type(value), _field_names(type(value))
        if not torch.compiler.is_compiling():
            _check_has_no_other_state(value, names)
        return cls, *[_describe(getattr(value, n), f"{cls.__name__}.{n}") for n in names]
    if type(value) is tuple:
        return tuple, *[_describe(item, place) for item in value]
    if value is None or type(value) in (bool, str):
        return value
    if type(value) in (int, float, torch.SymInt, torch.SymFloat):
        if torch.compiler.is_compiling():
            return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
        return value
    raise TypeError(
        f"{place} is a {type(value).__name__}; fields are compiled in, so each must be None, a"
        " bool, int, float or str, an Activation, or a tuple of those"
    )


def _check_has_no_other_state(instance: object, names: tuple[str, ...]) -> None:
    for name in vars(instance):
        if name not in names and not hasattr(type(instance), name):
            raise TypeError(f"{type(instance).__name__}.{name} must be a field or a property")


@constant
def _field_names(cls: type) -> tuple[str, ...]:
    return registry.field_names(cls)


@constant
def _key(description: object) -> str:
    exact = description, repr(description)  # As 1, 1.0 and True are equal.
    if exact not in _keys or not registry.is_current(_keys[exact]):
        _keys[exact] = registry.register(_rebuild(description))
    return _keys[exact]


def _rebuild(description: object) -> Any:
    if type(description) is not tuple:
        return description
    cls, *fields = description
    values = tuple(map(_rebuild, fields))
    if cls is tuple:
        return values
    instance = object.__new__(cls)
    for name, value in zip(registry.field_names(cls), values, strict=True):
        object.__setattr__(instance, name, value)
    _check_reaches_nothing_learnt(instance)
    if isinstance(instance, Fusion):
        check_fusion(instance)
    else:
        with on_real_tensors():
            _check_activation(instance)
    return instance


def _check_reaches_nothing_learnt(instance: Fusion | Activation) -> None:
    """Autograd sees only the op's arguments, so any other tensor would go without in silence."""
    opaque = CodeDigest(instance).opaque
    attributes = [held for owner in opaque for held in getattr(owner, "__dict__", {}).values()]
    for value in (*opaque, *attributes):
        for tensor in value.parameters() if isinstance(value, torch.nn.Module) else [value]:
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                raise TypeError(
                    f"{type(instance).__name__} reaches a tensor of shape {list(tensor.shape)} that"
                    " requires a gradient, through a global, closure or class attribute; only a"
                    " fusion's Arguments get one"
                )


def _check_activation(activation: Activation) -> None:
    name, step = type(activation).__name__, 1e-6
    # Zero, then points that are unlikely to lie on a kink.
    x = torch.cat([torch.zeros(1, device="cpu"), torch.arange(-8.0137, 8, 0.1009, device="cpu")])

    def evaluate(method: str, points: torch.Tensor) -> torch.Tensor:
        try:
            result = activations.evaluate(getattr(activation, method), points)
        except Exception as error:
            raise RuntimeError(f"{name}.{method} failed on a tensor: {error!r}") from error
        if not result[0].isfinite():
            raise ValueError(f"{name}.{method} is {result[0]} at 0, where padding needs it finite")
        return result[1:]

    x = x.double()
    shift = step * (x != 0)
    expected = (evaluate("value", x + shift) - evaluate("value", x - shift)) / (2 * step)
    found = evaluate("slope", x)
    wrong = ~torch.isclose(found, expected, 1e-3, 1e-3) & expected.isfinite()
    if wrong.any():
        at = int(wrong.nonzero()[wrong.sum() // 2])
        raise ValueError(
            f"{name}.slope is {found[at]:.4g} at {x[at + 1]:.4g}; it must be the derivative of"
            f" {name}.value, {expected[at]:.4g}"
        )
