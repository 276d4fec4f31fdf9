"""`explain` asks an op for its route, without running it."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, TypeAlias

from torch import Tensor

from normfuse.launch.devices import IMAGINED_H100
from normfuse.ops.dispatch.pretending import PlacedOn
from normfuse.planning.heuristics import Explanation

Explainer: TypeAlias = Callable[[SimpleNamespace], Explanation[Any]]
"""It gets the public function's arguments as attributes."""

_explainers: dict[Callable[..., object], Explainer] = {}


def explain(op: Callable[..., object], /, *args: object, **kwargs: object) -> Explanation[Any]:
    """Returns the route that `op(*args, **kwargs)` would take, the reason, and the kernel's config.

    It checks the arguments as the op does. It compiles nothing and launches nothing. For
    `meta` tensors it answers for an H100.
    """
    if not callable(op) or op not in _explainers:
        names = ", ".join(f"normfuse.{known.__name__}" for known in _explainers)
        raise ValueError(f"op is {op!r}; allowed: {names}")
    call = inspect.signature(op).bind(*args, **kwargs)
    call.apply_defaults()
    first = next(iter(call.arguments.values()))
    is_on_meta = isinstance(first, Tensor) and first.device.type == "meta"
    with PlacedOn(IMAGINED_H100) if is_on_meta else nullcontext():
        return _explainers[op](SimpleNamespace(**call.arguments))


def register_explainer(op: Callable[..., object], explainer: Explainer) -> None:
    _explainers[op] = explainer
