"""Recognises a causal mask, in the spellings that build their triangle inside the graph."""

import torch
from torch.fx import Node

from normfuse.compiler.graph import nodes
from normfuse.compiler.graph.nodes import arguments, either_way, example, name, number, operands


def before_triangle(node: Node, fill: float) -> Node | None:
    """Returns the matrices that `node` repeats, with `fill` above their diagonals."""
    masked: list[tuple[Node, Node, bool]] = []
    if name(node) == "masked_fill":
        given = arguments(node, "input", "mask", "value")
        masked = [(given.input, given.mask, False)] if given and number(given.value) == fill else []
    elif fill == 0:
        if _cut_at(node, "tril", 0):
            return node.all_input_nodes[0]
        masked = [(values, mask, True) for values, mask in either_way(node, "mul")]
    for values, mask, is_lower in masked:
        if not (nodes.is_tensor(values) and nodes.is_tensor(mask)):
            continue
        shape = example(node).shape
        is_whole = nodes.same_sizes(example(values).shape, shape)
        is_matrix = nodes.same_sizes(example(mask).shape, shape[-2:])
        if is_whole and is_matrix and _is_triangle(mask, is_lower):
            return values
    return None


def _is_triangle(mask: Node, is_lower: bool) -> bool:
    """A lower one has ones up to the diagonal, and an upper one everywhere else."""
    left, right = nodes.both_operands(mask, "eq")
    for negated in (
        *operands(mask, "invert"),
        *operands(mask, "logical_not"),
        *[left] * (right == 0),
    ):
        is_bitwise = name(mask) == "invert" and example(mask).dtype != torch.bool
        return not is_bitwise and _is_triangle(negated, not is_lower)
    if name(mask) == "bool":
        return _is_triangle(mask.all_input_nodes[0], is_lower)
    is_cut = _cut_at(mask, "tril", 0) if is_lower else _cut_at(mask, "triu", 1)
    return is_cut and name(mask.all_input_nodes[0]) in ("ones", "new_ones")


def _cut_at(node: Node, operation: str, diagonal: int) -> bool:
    given = name(node) == operation and arguments(node, "input", diagonal=0)
    return bool(given and given.diagonal == diagonal)
