"""Finds the linear layers on each side of a norm, and says why where there are none."""

from typing import Any, NamedTuple

from torch.fx import Node

from normfuse.compiler.graph import nodes
from normfuse.compiler.graph.nodes import arguments, either_way, example, name, operands, origin
from normfuse.compiler.patterns.activations import activation_after
from normfuse.compiler.patterns.norms import FoundNorm
from normfuse.compiler.patterns.operands import Viewed, permuted
from normfuse.reference.activations import GATED

_MOST_WEIGHTS = 6
_GATED_BY = {gate: str(gated) for gated, gate in GATED.items()}


class NoMatch(Exception):
    """Its text goes into the report."""


class FoundLinear(NamedTuple):
    x: Node
    weight: Node | Viewed
    bias: Node | None
    out: Node


class Before(NamedTuple):
    linear: FoundLinear
    residual: Node | None
    z: Node


class After(NamedTuple):
    linears: list[FoundLinear]
    activation: str | None
    ys: list[Node]


def linear_at(node: Any) -> FoundLinear | None:
    found = None
    if name(node) == "linear" and (given := arguments(node, "input", "weight", bias=None)):
        found = FoundLinear(given.input, given.weight, given.bias, node)
    elif len(three := operands(node, "addmm")) == 3:
        bias, x, transposed = three
        found = FoundLinear(x, permuted(transposed, (1, 0)), bias, node)
    elif len(pair := operands(node, "matmul")) == 2:
        x, transposed = pair
        found = FoundLinear(x, permuted(transposed, (1, 0)), None, node)
    for product, bias in either_way(node, "add"):
        inner = (
            nodes.is_tensor(product) and nodes.is_vector_for(bias, product) and linear_at(product)
        )
        if inner and not inner.bias and len(product.users) == 1:
            # A bias that widens the sum would lose its precision inside the linear layer.
            widens = example(node).dtype != example(product).dtype
            return None if widens else inner._replace(bias=bias, out=node)
    if found is None or (found.bias and not nodes.is_vector_for(found.bias, node)):
        return None
    weight = found.weight.source if isinstance(found.weight, Viewed) else found.weight
    return found if example(weight).dim() == 2 else None


def linear_before(norm: FoundNorm) -> Before:
    z: Node = origin(norm.x)
    if linear := linear_at(z):
        return Before(linear, None, z)
    reason = f"its input comes from {_describe(z)}"
    for branch, residual in either_way(z, "add"):
        linear = linear_at(origin(branch))
        if not linear:
            if name(origin(branch)) == "dropout":
                reason = f"its input comes from {_describe(origin(branch))}"
        elif not all(has_shape_of(z, term) for term in (branch, residual)):
            reason = "the sum before it broadcasts"
        elif example(z).itemsize > max(example(n).itemsize for n in (linear.out, residual)):
            reason = "the sum before it is wider than the linear layer and the residual"
        elif set(nodes.readers(linear.out)) != {z}:
            reason = "the linear layer before it has other users"
        else:
            return Before(linear, residual, z)
    raise NoMatch(reason)


def residual_after(norm: FoundNorm) -> tuple[Node, Node] | None:
    """Returns what is added to the norm's output, and the sum."""
    total = nodes.sole_reader(norm.out)
    for normed, residual in either_way(total, "add"):
        is_output = origin(normed) is origin(norm.out)
        if total and is_output and has_shape_of(total, normed) and has_shape_of(total, residual):
            return residual, total
    return None


def linears_after(norm: FoundNorm) -> list[After]:
    """Returns the linear layers with their activation if they have one, and then without."""
    readers = sorted(set(nodes.readers(norm.out)))
    linears = [
        _with_bias(linear)
        for linear in map(linear_at, readers)
        if linear and origin(linear.x) is origin(norm.out)
    ][:_MOST_WEIGHTS]
    if not linears:
        raise NoMatch(f"its output goes to {_describe(readers[0]) if readers else 'nothing'}")
    bare = After(linears, None, [linear.out for linear in linears])
    activated = _gated(linears) or _pointwise(linears)
    return [activated, bare] if activated else [bare]


def has_shape_of(node: Node, other: object) -> bool:
    return nodes.is_tensor(other) and nodes.same_sizes(example(node).shape, example(other).shape)


def _with_bias(linear: FoundLinear) -> FoundLinear:
    users = list(linear.out.users)
    longer = linear_at(users[0]) if len(users) == 1 and name(users[0]) == "add" else None
    return longer if longer and longer.x is linear.x else linear


def _pointwise(linears: list[FoundLinear]) -> After | None:
    found = [each for linear in linears if (each := activation_after(linear.out))]
    names = {activation for activation, _ in found}
    if len(found) < len(linears) or len(names) > 1:
        return None
    return After(linears, names.pop(), [y for _, y in found])


def _gated(linears: list[FoundLinear]) -> After | None:
    for gate, up in (linears, linears[::-1]) if len(linears) == 2 else ():
        activation, activated = activation_after(gate.out) or ("", gate.out)
        product = nodes.sole_reader(activated)
        if product and activation in _GATED_BY and nodes.sole_reader(up.out) is product:
            factors = operands(product, "mul")
            if factors and all(has_shape_of(product, factor) for factor in factors):
                return After([gate, up], _GATED_BY[activation], [product])
    return None


def _describe(node: Node) -> str:
    if node.op in ("placeholder", "output"):
        return f"the graph's {'outputs' if node.op == 'output' else 'inputs'}"
    if "normfuse" in node.meta:
        return "a linear layer that another norm has taken"
    if name(node) == "getitem" and name(nodes.first_argument(node)) == "tag_activation_checkpoint":
        return "a checkpointed region"
    if name(node) == "dropout":
        return "active dropout"
    if nodes.passes_on(node):
        return "a view that cuts or joins rows"
    return f"`{name(node) or node.name}`"
