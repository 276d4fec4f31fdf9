"""Recognises the FlashNormAttention block: `rms_norm(attention(u, k, v) + u) + q`, `u = LN(q)`.

The walk goes backwards from the sum, and carries a letter for each axis of the value at hand:
`b`atch, `q`uery, `k`ey, `h`ead and `d`epth.
"""

from typing import Any, NamedTuple

from torch.fx import Node

from normfuse.compiler import nodes
from normfuse.compiler.activations import activation_after
from normfuse.compiler.linears import has_shape_of
from normfuse.compiler.nodes import arguments, either_way, example, name, number, operands
from normfuse.compiler.norms import FoundNorm, norm_at
from normfuse.compiler.operands import permuted

_LONGEST_ACTIVATION = 24


class FoundAttention(NamedTuple):
    u: Node
    shape: tuple[Any, ...]
    """Of the queries, as the ops take them."""
    options: dict[str, Any]


class FoundBlock(NamedTuple):
    attention: FoundAttention
    rms_norm: FoundNorm
    out: Node
    rounded: tuple[Node, ...]
    """The products, and the sum of the attention and `u`."""


def block_from(layer_norm: FoundNorm) -> FoundBlock | None:
    if layer_norm.kind != "layer":
        return None
    u, width = _source(layer_norm.out), example(layer_norm.x).shape[-1:]
    for total in nodes.readers(u, nodes.passes_on):
        for attended in _added_to(total, u):
            attention = _gdpa(_source(attended)) or _spelled_out(attended)
            if not attention or _source(attention.u) is not u:
                continue
            if not nodes.same_sizes([attention.shape[-2] * attention.shape[-1]], width):
                continue
            if (rms_norm := _rms_norm_of(total, width)) and rms_norm.eps == layer_norm.eps:
                out = nodes.sole_reader(rms_norm.out, nodes.passes_on)
                others = _added_to(out, _source(layer_norm.x))
                if out and any(_source(other) is _source(rms_norm.out) for other in others):
                    return FoundBlock(attention, rms_norm, out, (*_products(attended, u), total))
    return None


def _products(node: Node, u: Node) -> list[Node]:
    """Those on the way from `u` to the node."""
    found, seen, pending = [], set(), [node]
    while pending:
        if (node := pending.pop()) > u and node not in seen:
            seen.add(node)
            pending += node.all_input_nodes
            if name(node) in ("matmul", "einsum", "scaled_dot_product_attention"):
                found.append(node)
    return found


def _source(node: Any) -> Any:
    return nodes.origin(node, nodes.passes_on)


def _added_to(total: Any, term: Node) -> list[Node]:
    pairs = either_way(total, "add")
    return [
        b
        for a, b in pairs
        if _source(a) is term and has_shape_of(total, a) and has_shape_of(total, b)
    ]


def _rms_norm_of(total: Node, width: Any) -> FoundNorm | None:
    for norm in map(norm_at, nodes.readers(total, nodes.passes_on)):
        if not norm or norm.kind != "rms" or norm.bias or norm.dimensions != 1:
            continue
        if _source(norm.x) is total and nodes.same_sizes(example(norm.x).shape[-1:], width):
            return norm
    return None


def _gdpa(node: Node) -> FoundAttention | None:
    """Dynamo traces `normfuse.gdpa` down to its registered op."""
    call, index = operands(node, "getitem") or (None, None)
    if name(call) != "normfuse.attention.default" or index != 0:
        return None
    u, k, v, *_, q_offsets, k_offsets, activations, scale, eps, pinned, _ = call.args
    # The fused op zeroes rows outside every sequence, which the norms around `gdpa` do not.
    if eps is not None or pinned is not None or q_offsets is not None:
        return None
    options = {"k": k, "v": v, "cu_seqlens_k": k_offsets}
    names = tuple(activations.split(","))
    options |= {"activation": names if len(names) > 1 else names[0], "scale": number(scale)}
    return FoundAttention(u, example(u).shape, options)


def _spelled_out(attended: Node) -> FoundAttention | None:
    node = _source(attended)
    if not nodes.is_tensor(node) or example(node).dim() != 4:
        return None
    shape, (node, axes) = example(node).shape, _before_permutes(node, "bqhd")
    found = _scaled_dot_product(node, axes) or _two_products(node, axes)
    if not found:
        return None
    queries, k, v, activation, scale = found
    u, axes = _before_permutes(*queries)
    if axes != "bqhd" or not nodes.same_sizes(example(u).shape, shape):
        return None
    k, v = (permuted(tensor, [axes.index(a) for a in "bkhd"]) for tensor, axes in (k, v))
    return FoundAttention(u, shape, {"k": k, "v": v, "activation": activation, "scale": scale})


def _scaled_dot_product(node: Node, axes: str) -> tuple[Any, ...] | None:
    defaults = {"attn_mask": None, "dropout_p": 0, "is_causal": False, "scale": None}
    given = name(node) == "scaled_dot_product_attention" and arguments(
        node, "query", "key", "value", **defaults, enable_gqa=False
    )
    if not given or axes != "bhqd" or any(example(t).dim() != 4 for t in given[:3]):
        return None
    u, k, v, mask, dropout, is_causal, scale, _ = given
    if mask or is_causal is not False or number(dropout) != 0:
        return None
    return (u, axes), (k, "bhkd"), (v, "bhkd"), "softmax", scale and number(scale)


def _two_products(node: Node, axes: str) -> tuple[Any, ...] | None:
    if not (second := _factors(node, axes, "k", ("bhqk", "bkhd"))):
        return None
    (weights, axes), v = second
    if not (activated := _activation_ending_at(_same_shape_source(weights), axes)):
        return None
    scores, scale = _before_scaling(activated[1])
    if not (first := _factors(scores, axes, "d", ("bqhd", "bkhd"))):
        return None
    (u, u_axes), k = first
    u, u_scale = _before_scaling(u)
    return (u, u_axes), k, v, activated[0], scale * u_scale


def _factors(
    node: Node, axes: str, summed: str, wanted: tuple[str, str]
) -> list[tuple[Node, str]] | None:
    """The product's operands with their axes, if those are the `wanted` ones in any order."""
    if name(node) == "einsum" and isinstance(node.args[0], str):
        equation, tensors = node.args[0], node.args[1:]
    else:
        equation, tensors = "wxij,wxjk->wxik", operands(node, "matmul")
    inputs, _, output = equation.replace(" ", "").partition("->")
    terms, letters = inputs.split(","), dict(zip(output, axes, strict=False))
    if len(tensors) != 2 or len(output) != 4 or len(set(inputs) - {",", *output}) != 1:
        return None
    if not all(nodes.is_tensor(t) and example(t).dim() == 4 for t in tensors):
        return None
    found: list[Any] = [
        (tensor, "".join(letters.get(letter, summed) for letter in term))
        for tensor, term in zip(tensors, terms, strict=True)
    ]
    for pair in (found, found[::-1]):
        if [sorted(axes) for _, axes in pair] == list(map(sorted, wanted)):
            return pair
    return None


def _activation_ending_at(end: Node, axes: str) -> tuple[str, Node] | None:
    """Its name and its input."""
    if name(end) == "softmax":
        given = arguments(end, "input", "dim", _stacklevel=3, dtype=None)
        over_keys = given and isinstance(given[1], int) and axes[given[1]] == "k"
        return ("softmax", given[0]) if given and over_keys else None
    start = end
    for _ in range(_LONGEST_ACTIVATION):
        if name(start) in ("matmul", "einsum"):
            return "identity", end
        if not (inputs := list(filter(nodes.is_tensor, start.all_input_nodes))):
            break
        start = min(inputs)
        if (found := activation_after(start)) and found[1] is end:
            return found[0], start
    return None


def _same_shape_source(node: Node) -> Node:
    while (source := nodes.passes_on(node)) and has_shape_of(node, source):
        node = source
    return node


def _before_scaling(node: Node) -> tuple[Node, float]:
    node = _same_shape_source(node)
    factors = [(a, number(b)) for a, b in either_way(node, "mul")]
    if (pair := operands(node, "div")) and (divisor := number(pair[1])):
        factors.append((pair[0], 1 / divisor))
    for scaled, factor in factors:
        if factor is not None:
            source, earlier = _before_scaling(scaled)
            return source, earlier * factor
    return node, 1.0


def _before_permutes(node: Node, axes: str) -> tuple[Node, str]:
    node = _same_shape_source(node)
    given: Any = (operands(node, "transpose") or operands(node, "permute"))[1:]
    given = (0, 1, 3, 2) if name(node) == "mT" else given
    order = list(given[0] if given and isinstance(given[0], (tuple, list)) else given)
    if not order or not all(isinstance(axis, int) for axis in order):
        return node, axes
    if name(node) == "transpose":
        (first, second), order = order, list(range(4))
        order[first], order[second] = order[second], order[first]
    order = [axis % 4 for axis in order]
    return _before_permutes(
        node.all_input_nodes[0], "".join(axes[order.index(a)] for a in range(4))
    )
