"""Recognises a pointwise activation by its values, so that any spelling of it will do."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from normfuse.compat.torch_private import on_real_tensors
from normfuse.compiler.graph import nodes
from normfuse.reference.activations import POINTWISE

# No comparison or clamp is among them: either could act only where no probe falls.
_OPERATIONS = (
    *("add", "sub", "mul", "div", "neg", "pow", "square", "tanh", "erf", "sigmoid"),
    *("gelu", "relu", "leaky_relu", "silu", "hardswish"),
)


def activation_after(start: Node) -> tuple[str, Node] | None:
    """Returns the name and last node of an activation that is all that reads `start`."""
    unread, found = set(start.users), None
    with on_real_tensors():
        x = _probes()
        values = {start: x}
        while unread:
            node = min(unread)
            if (value := _evaluate(node, values)) is None:
                break
            values[node] = value
            unread.remove(node)
            if not unread and not nodes.passes_on(node) and (known := _identify(x, value)):
                found = known, node
            unread |= node.users.keys()
    return found


def _probes() -> Tensor:
    near = torch.linspace(-12, 12, 385, dtype=torch.float64, device="cpu")
    far = torch.logspace(-4, 30, 69, dtype=torch.float64, device="cpu")
    return torch.cat([near, far, -far])


def _evaluate(node: Node, values: dict[Node, Tensor]) -> Tensor | None:
    if source := nodes.passes_rows_on(node):
        return values.get(source)
    others = [given for given in node.all_input_nodes if given not in values]
    if nodes.name(node) not in _OPERATIONS or any(nodes.number(given) is None for given in others):
        return None
    shapes = (nodes.example(given).shape for given in node.all_input_nodes if given in values)
    if not all(nodes.same_sizes(shape, nodes.example(node).shape) for shape in shapes):
        return None
    args, kwargs = map_arg(
        (node.args, node.kwargs), lambda n: values[n].clone() if n in values else nodes.number(n)
    )
    function: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
    result: Tensor = function(*args, **kwargs)
    return result


def _identify(x: Tensor, y: Tensor) -> str | None:
    for name, activation in POINTWISE.items():
        # Loose enough for constants written with seven digits. The two GELUs differ by 5e-4.
        if name != "identity" and torch.allclose(y, activation.forward(x), rtol=1e-6, atol=1e-7):
            return name
    return None
