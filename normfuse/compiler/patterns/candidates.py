"""Lists the calls that could replace a norm and its neighbours, the most inclusive first."""

from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Node

from normfuse.compiler.graph import nodes
from normfuse.compiler.graph.nodes import example
from normfuse.compiler.patterns import linears
from normfuse.compiler.patterns.attention_block import FoundBlock, block_from
from normfuse.compiler.patterns.linears import After, Before, FoundLinear, NoMatch
from normfuse.compiler.patterns.norms import FoundNorm
from normfuse.compiler.patterns.operands import Viewed, reshaped
from normfuse.ops.attention import flash_norm_attention
from normfuse.ops.linear_norm import linear_norm
from normfuse.ops.linear_norm_linear import linear_norm_linear
from normfuse.ops.norm_linear import norm_linear


class Candidate(NamedTuple):
    op: Callable[..., object]
    arguments: dict[str, object]
    results: list[Node]
    """The op's first outputs replace these."""
    extras: dict[str, Node]
    """Its further outputs can replace these, in order, by the flag that asks for each."""
    norms: list[FoundNorm]
    place: Node
    """The call goes right after this node."""
    rounded: tuple[Node, ...] = ()
    """These are values on the way that the op may hold in its output's dtype."""


def candidates_for(norm: FoundNorm) -> tuple[list[Candidate], list[str]]:
    """Also returns, for each side of the norm that has nothing to fuse with, the reason."""
    if norm.dimensions != 1:
        return [], ["it spans several dimensions"]
    before, afters, reasons = None, [], []
    try:
        before = linears.linear_before(norm)
    except NoMatch as reason:
        reasons.append(str(reason))
    try:
        afters = linears.linears_after(norm)
    except NoMatch as reason:
        reasons.append(str(reason))

    found = [block_candidate(block)] if (block := block_from(norm)) else []
    found += (_chain(before, norm, after) for after in afters if before)
    found += (_norm_linear(norm, after) for after in afters)
    if before and (post := linears.residual_after(norm)):
        found.append(_linear_norm(before, norm, *post))
    if before:
        found.append(_linear_norm(before, norm, None, norm.out))
    return found, reasons


def _norm_arguments(norm: FoundNorm) -> dict[str, object]:
    return {"norm": norm.kind, "norm_weight": norm.weight, "norm_bias": norm.bias, "eps": norm.eps}


def _like_output(node: Node | None, linear: FoundLinear) -> Viewed | None:
    return None if node is None else reshaped(node, example(linear.out).shape)


def _before_arguments(before: Before, suffix: str = "") -> dict[str, object]:
    x, weight, bias, _ = before.linear
    residual = _like_output(before.residual, before.linear)
    return {"x": x, f"weight{suffix}": weight, f"bias{suffix}": bias, "residual": residual}


def _after_arguments(after: After, suffix: str = "") -> dict[str, object]:
    _, weights, biases, _ = zip(*after.linears, strict=True)
    return {f"weight{suffix}": weights, f"bias{suffix}": biases, "activation": after.activation}


def _chain(before: Before, norm: FoundNorm, after: After) -> Candidate:
    arguments = (
        _before_arguments(before, "1") | _after_arguments(after, "2") | _norm_arguments(norm)
    )
    extras = {"return_prenorm": before.z, "return_normed": norm.out}
    return Candidate(linear_norm_linear, arguments, after.ys, extras, [norm], norm.out)


def _norm_linear(norm: FoundNorm, after: After) -> Candidate:
    arguments = {"x": norm.x} | _after_arguments(after) | _norm_arguments(norm)
    extras = {"return_prenorm": norm.x, "return_normed": norm.out}
    return Candidate(norm_linear, arguments, after.ys, extras, [norm], norm.out)


def _linear_norm(before: Before, norm: FoundNorm, addend: Node | None, y: Node) -> Candidate:
    arguments = _before_arguments(before) | _norm_arguments(norm)
    arguments["post_residual"] = _like_output(addend, before.linear)
    arguments["out_dtype"] = nodes.example(y).dtype
    return Candidate(linear_norm, arguments, [y], {"return_prenorm": before.z}, [norm], y)


def block_candidate(block: FoundBlock) -> Candidate:
    first, second = block.layer_norm, block.rms_norm
    arguments: dict[str, object] = {
        "q": reshaped(block.q, block.attention.shape),
        **block.attention.options,
        "pre_norm": bool(first),
        "inner_residual": block.inner_residual,
        "post_norm": bool(second),
        "outer_residual": block.outer_residual,
    }
    if first:
        arguments |= {"ln_weight": first.weight, "ln_bias": first.bias, "eps": first.eps}
    if second:
        arguments |= {"rms_weight": second.weight, "eps": second.eps}
    norms = [norm for norm in (first, second) if norm]
    return Candidate(
        flash_norm_attention, arguments, [block.out], {}, norms, block.out, block.rounded
    )
