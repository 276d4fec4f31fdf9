"""Recognises the FlashNormAttention block, `rms_norm(attention(u, k, v) + u) + q` with `u = LN(q)`.

Either norm and either residual may be missing.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Node

from normfuse.compiler.graph import nodes
from normfuse.compiler.graph.nodes import either_way, example, name
from normfuse.compiler.patterns.attention import FoundAttention, attention_at
from normfuse.compiler.patterns.linears import has_shape_of
from normfuse.compiler.patterns.norms import FoundNorm, norm_at

_MOST_NODES_IN_AN_ATTENTION = 64


class FoundBlock(NamedTuple):
    q: Node
    layer_norm: FoundNorm | None
    attention: FoundAttention
    inner_residual: bool
    rms_norm: FoundNorm | None
    outer_residual: bool
    out: Node
    rounded: tuple[Node, ...]
    """These are the products, and the sum of the attention and `u`."""


def block_from(norm: FoundNorm) -> FoundBlock | None:
    """Returns the block whose first norm this is."""
    if norm.kind == "rms":
        block = _without_layer_norm(_source(norm.x))
        return block if block and block.rms_norm and block.rms_norm.start is norm.start else None
    u = _source(norm.out)
    for attended in _following(u):
        attention = attention_at(attended)
        if attention and _source(attention.u) is u and _spans_the_heads(norm, attention):
            return _around(attended, attention, norm)
    return None


def block_without_norms(total: Node) -> FoundBlock | None:
    """Returns the block that has only residuals, if `total` adds its first."""
    block = _without_layer_norm(total) if name(total) == "add" else None
    return block if block and block.inner_residual and not block.rms_norm else None


def _without_layer_norm(z: Node) -> FoundBlock | None:
    for attended in (z, *(_source(term) for term, _ in either_way(z, "add"))):
        if isinstance(attended, Node) and (attention := attention_at(attended)):
            return _around(attended, attention, None)
    return None


def _around(attended: Node, attention: FoundAttention, layer_norm: FoundNorm | None) -> FoundBlock:
    u = _source(attention.u)
    q = layer_norm.x if layer_norm else u
    inner = _sum_of(attended, u)
    rms_norm = _rms_norm_of(inner or attended, attention, layer_norm)
    last = rms_norm.out if rms_norm else inner or attended
    outer = _sum_of(last, _source(q))
    out = outer or last
    while len(out.users) == 1 and not example(out).is_contiguous():
        (user,) = out.users
        if nodes.passes_on(user) is not out:
            break
        out = user
    rounded = *_products(attended, u), inner or attended
    return FoundBlock(q, layer_norm, attention, bool(inner), rms_norm, bool(outer), out, rounded)


def _following(start: Node) -> Iterator[Node]:
    """Yields the first nodes that depend on it, short of any linear layer."""
    pending = set(start.users)
    for _ in range(_MOST_NODES_IN_AN_ATTENTION):
        if not pending:
            return
        pending.remove(node := min(pending))
        if name(node) not in ("linear", "addmm"):
            yield node
            pending.update(node.users)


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


def _source(node: Node) -> Node:
    source: Node = nodes.origin(node, nodes.passes_on)
    return source


def _sum_of(value: Node, residual: Node) -> Node | None:
    """Returns the value's only reader, if that adds the residual."""
    total = nodes.sole_reader(value, nodes.passes_on)
    for a, b in either_way(total, "add"):
        is_pair = _source(a) is _source(value) and _source(b) is residual
        if total and is_pair and has_shape_of(total, a) and has_shape_of(total, b):
            return total
    return None


def _rms_norm_of(z: Node, attention: FoundAttention, first: FoundNorm | None) -> FoundNorm | None:
    for norm in map(norm_at, nodes.readers(z, nodes.passes_on)):
        if not norm or norm.kind != "rms" or norm.bias or norm.dimensions != 1:
            continue
        shares_eps = first is None or norm.eps == first.eps
        if _source(norm.x) is z and shares_eps and _spans_the_heads(norm, attention):
            return norm
    return None


def _spans_the_heads(norm: FoundNorm, attention: FoundAttention) -> bool:
    *_, heads, size = attention.shape
    return nodes.same_sizes(example(norm.x).shape[-1:], [heads * size])
