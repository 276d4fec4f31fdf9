"""Recognises the FlashNormAttention block: `rms_norm(attention(u, k, v) + u) + q`, `u = LN(q)`.

The walk goes backwards from the sum, and carries a letter for each axis of the value at hand:
`b`atch, `q`uery, `k`ey, `h`ead and `d`epth.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node

from normfuse.compat.torch_private import tree_leaves
from normfuse.compiler.graph import nodes
from normfuse.compiler.graph.nodes import arguments, either_way, example, name, number, operands
from normfuse.compiler.patterns.activations import activation_after
from normfuse.compiler.patterns.linears import has_shape_of
from normfuse.compiler.patterns.norms import FoundNorm, norm_at
from normfuse.compiler.patterns.operands import permuted
from normfuse.ops import attention as attention_op
from normfuse.ops.dispatch.records import RecordLayout

_LONGEST_ACTIVATION = 24
_ATTENTION_LAYOUT = RecordLayout(attention_op.Arguments)


class FoundAttention(NamedTuple):
    u: Node
    shape: torch.Size
    """It is that of the queries, as the ops take them."""
    options: Mapping[str, object]


class FoundBlock(NamedTuple):
    attention: FoundAttention
    rms_norm: FoundNorm
    out: Node
    rounded: tuple[Node, ...]
    """These are the products, and the sum of the attention and `u`."""


class _Products(NamedTuple):
    """These are the operands of a spelled-out attention, each with the letters of its axes."""

    queries: tuple[Node, str]
    keys: tuple[Node, str]
    values: tuple[Node, str]
    activation: str
    scale: float | None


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
    """Returns the matrix products on the way from `u` to the node."""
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


def _rms_norm_of(total: Node, width: torch.Size) -> FoundNorm | None:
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
    given = _ATTENTION_LAYOUT.unpack(call.args)
    inputs = given.inputs
    # The fused op zeroes rows outside every sequence, which the norms around `gdpa` do not.
    if inputs.eps is not None or given.cta_heads is not None or inputs.q_offsets is not None:
        return None
    first, *others = inputs.activations.split(",")
    options = {
        "k": inputs.k,
        "v": inputs.v,
        "cu_seqlens_k": inputs.k_offsets,
        "activation": (first, *others) if others else first,
        "scale": number(inputs.scale),
    }
    return FoundAttention(cast(Node, inputs.q), example(inputs.q).shape, options)


def _spelled_out(attended: Node) -> FoundAttention | None:
    node = _source(attended)
    if not nodes.is_tensor(node) or example(node).dim() != 4:
        return None
    shape, (node, axes) = example(node).shape, _before_permutes(node, "bqhd")
    found = _scaled_dot_product(node, axes) or _two_products(node, axes)
    if not found:
        return None
    u, axes = _before_permutes(*found.queries)
    if axes != "bqhd" or not nodes.same_sizes(example(u).shape, shape):
        return None
    k, v = (
        permuted(tensor, [axes.index(a) for a in "bkhd"])
        for tensor, axes in (found.keys, found.values)
    )
    options = {"k": k, "v": v, "activation": found.activation, "scale": found.scale}
    return FoundAttention(u, shape, options)


def _scaled_dot_product(node: Node, axes: str) -> _Products | None:
    defaults = {"attn_mask": None, "dropout_p": 0, "is_causal": False, "scale": None}
    given = name(node) == "scaled_dot_product_attention" and arguments(
        node, "query", "key", "value", **defaults, enable_gqa=False
    )
    if not given or axes != "bhqd":
        return None
    if any(example(tensor).dim() != 4 for tensor in (given.query, given.key, given.value)):
        return None
    if given.attn_mask or given.is_causal is not False or number(given.dropout_p) != 0:
        return None
    keys, values = (given.key, "bhkd"), (given.value, "bhkd")
    return _Products(
        (given.query, axes), keys, values, "softmax", given.scale and number(given.scale)
    )


def _two_products(node: Node, axes: str) -> _Products | None:
    if not (second := _factors(node, axes, "k", ("bhqk", "bkhd"))):
        return None
    (weights, axes), v = second
    if not (activated := _activation_ending_at(_same_shape_source(weights), axes)):
        return None
    activation, scaled_scores = activated
    scores, scale = _before_scaling(scaled_scores)
    if not (first := _factors(scores, axes, "d", ("bqhd", "bkhd"))):
        return None
    (u, u_axes), k = first
    u, u_scale = _before_scaling(u)
    return _Products((u, u_axes), k, v, activation, scale * u_scale)


def _factors(
    node: Node, axes: str, summed: str, wanted: tuple[str, str]
) -> list[tuple[Node, str]] | None:
    """Returns the product's operands and axes, if they are the `wanted` ones in any order."""
    equation, *tensors = operands(node, "einsum") or ("wxij,wxjk->wxik", *operands(node, "matmul"))
    if not isinstance(equation, str):
        return None
    inputs, _, output = equation.replace(" ", "").partition("->")
    terms, letters = inputs.split(","), dict(zip(output, axes, strict=False))
    if len(tensors) != 2 or len(output) != 4 or len(set(inputs) - {",", *output}) != 1:
        return None
    if not all(nodes.is_tensor(t) and example(t).dim() == 4 for t in tensors):
        return None
    found = [
        (tensor, "".join(letters.get(letter, summed) for letter in term))
        for tensor, term in zip(tensors, terms, strict=True)
    ]
    for pair in (found, found[::-1]):
        if [sorted(axes) for _, axes in pair] == list(map(sorted, wanted)):
            return pair
    return None


def _activation_ending_at(end: Node, axes: str) -> tuple[str, Node] | None:
    """Returns its name and its input."""
    if name(end) == "softmax":
        given = arguments(end, "input", "dim", _stacklevel=3, dtype=None)
        over_keys = given and isinstance(given.dim, int) and axes[given.dim] == "k"
        return ("softmax", given.input) if given and over_keys else None
    start = end
    for _ in range(_LONGEST_ACTIVATION):
        if name(start) in ("matmul", "einsum"):
            return "identity", end
        if not (inputs := list(filter(nodes.is_tensor, start.all_input_nodes))):
            break
        start = min(inputs)
        activation, last = activation_after(start) or ("", None)
        if last is end:
            return activation, start
    return None


def _same_shape_source(node: Node) -> Node:
    while (source := nodes.passes_on(node)) and has_shape_of(node, source):
        node = source
    return node


def _before_scaling(node: Node) -> tuple[Node, float]:
    node = _same_shape_source(node)
    factors = [(a, number(b)) for a, b in either_way(node, "mul")]
    dividend, divisor = nodes.both_operands(node, "div")
    if constant := number(divisor):
        factors.append((dividend, 1 / constant))
    for scaled, factor in factors:
        if factor is not None:
            source, earlier = _before_scaling(scaled)
            return source, earlier * factor
    return node, 1.0


def _before_permutes(node: Node, axes: str) -> tuple[Node, str]:
    node = _same_shape_source(node)
    _, *given = operands(node, "transpose") or operands(node, "permute") or (None,)
    order = [0, 1, 3, 2] if name(node) == "mT" else tree_leaves(given)
    if not order or not all(isinstance(axis, int) for axis in order):
        return node, axes
    if name(node) == "transpose":
        (first, second), order = order, list(range(4))
        order[first], order[second] = order[second], order[first]
    order = [axis % 4 for axis in order]
    return _before_permutes(
        node.all_input_nodes[0], "".join(axes[order.index(a)] for a in range(4))
    )
