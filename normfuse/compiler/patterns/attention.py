"""Recognises an attention: `gdpa`, SDPA, or two products with an activation between them.

The walk goes backwards from the result, and carries a letter for each axis of the value at hand:
`b`atch, `q`uery, `k`ey, `h`ead and `d`epth.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, cast

import torch
from torch.fx import Node

from normfuse.compat.torch_private import tree_leaves
from normfuse.compiler.graph import nodes
from normfuse.compiler.graph.nodes import arguments, either_way, example, name, number, operands
from normfuse.compiler.patterns.activations import activation_after
from normfuse.compiler.patterns.linears import has_shape_of
from normfuse.compiler.patterns.operands import permuted
from normfuse.compiler.patterns.triangles import before_triangle
from normfuse.kernels.sm90.attention.spec import OPEN
from normfuse.ops import attention as attention_op
from normfuse.ops.dispatch.records import RecordLayout

_LONGEST_ACTIVATION = 24
_ATTENTION_LAYOUT = RecordLayout(attention_op.Arguments)


class FoundAttention(NamedTuple):
    u: Node
    shape: torch.Size
    """It is that of the queries, as the ops take them."""
    options: Mapping[str, object]


class _Products(NamedTuple):
    """These are the operands of a spelled-out attention, each with the letters of its axes."""

    queries: tuple[Node, str]
    keys: tuple[Node, str]
    values: tuple[Node, str]
    activation: str
    scale: float | None
    causal: bool


def attention_at(node: Node) -> FoundAttention | None:
    """Returns the attention whose `[B, L, H, D]` result the node is."""
    return _gdpa(node) or _spelled_out(node)


def _gdpa(node: Node) -> FoundAttention | None:
    """Dynamo traces `normfuse.gdpa` down to its registered op."""
    call, index = operands(node, "getitem") or (None, None)
    if name(call) != "normfuse.attention.default" or index != 0:
        return None
    given = _ATTENTION_LAYOUT.unpack(call.args)
    inputs, chosen = given.inputs, given.options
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
        "causal": chosen.right == 0,
        "window": tuple(None if side == OPEN else side for side in (chosen.left, chosen.right)),
        "num_targets": chosen.num_targets,
        "key_index": chosen.key_index,
        "out_scale": number(chosen.out_scale),
        "deterministic": chosen.deterministic,
    }
    return FoundAttention(cast(Node, inputs.q), example(inputs.q).shape, options)


def _spelled_out(node: Node) -> FoundAttention | None:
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
    keys, axes = found.keys
    # PyTorch puts the first query at the first key, and the ops the last at the last.
    if found.causal and not nodes.same_sizes([example(keys).shape[axes.index("k")]], shape[1:2]):
        return None
    options = {"activation": found.activation, "scale": found.scale, "causal": found.causal}
    return FoundAttention(u, shape, {"k": k, "v": v} | options)


def _scaled_dot_product(node: Node, axes: str) -> _Products | None:
    defaults = {"attn_mask": None, "dropout_p": 0, "is_causal": False, "scale": None}
    given = name(node) == "scaled_dot_product_attention" and arguments(
        node, "query", "key", "value", **defaults, enable_gqa=False
    )
    if not given or axes != "bhqd":
        return None
    if any(example(tensor).dim() != 4 for tensor in (given.query, given.key, given.value)):
        return None
    if given.attn_mask or not isinstance(given.is_causal, bool) or number(given.dropout_p) != 0:
        return None
    keys, values = (given.key, "bhkd"), (given.value, "bhkd")
    scale = given.scale and number(given.scale)
    return _Products((given.query, axes), keys, values, "softmax", scale, given.is_causal)


def _two_products(node: Node, axes: str) -> _Products | None:
    if not (second := _factors(node, axes, "k", ("bhqk", "bkhd"))):
        return None
    (weights, axes), v = second
    weights, causal = _before_masking(weights, axes, 0)
    if not (activated := _activation_ending_at(weights, axes)):
        return None
    activation, scaled_scores = activated
    if activation == "softmax":
        if causal:  # The weights would not sum to one.
            return None
        scaled_scores, causal = _before_masking(scaled_scores, axes, -math.inf)
    scores, scale = _before_scaling(scaled_scores)
    if not (first := _factors(scores, axes, "d", ("bqhd", "bkhd"))):
        return None
    (u, u_axes), k = first
    u, u_scale = _before_scaling(u)
    return _Products((u, u_axes), k, v, activation, scale * u_scale, causal)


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


def _before_masking(node: Node, axes: str, fill: float) -> tuple[Node, bool]:
    node = _same_shape_source(node)
    source = before_triangle(node, fill) if axes.endswith("qk") else None
    return (_same_shape_source(source), True) if source else (node, False)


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
