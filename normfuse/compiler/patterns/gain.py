"""Judges whether the cost model expects a rewrite to beat cuBLAS with Inductor's norm."""

import math
from typing import NamedTuple

from torch import Tensor

from normfuse.compiler.graph import nodes
from normfuse.compiler.patterns.rewrite import Rewrite
from normfuse.compiler.patterns.rivals import rival_region
from normfuse.compiler.patterns.stand_ins import StandInCall, call_on_stand_ins
from normfuse.compiler.policy import FEWEST_ROWS, Policy
from normfuse.kernels.sm90.attention.spec import KEY_TILE
from normfuse.launch.devices import hardware_of
from normfuse.ops.norm_linear import norm_linear
from normfuse.ops.steps.input_linear import InputLinear
from normfuse.ops.steps.normalize import Wanted
from normfuse.ops.steps.projection import Projection
from normfuse.planning.cost.traffic import streaming_time
from normfuse.planning.cost.unfused import split_time
from normfuse.planning.heuristics import estimate
from normfuse.planning.problem import Problem
from normfuse.protocol.config import FewRowsConfig
from normfuse.reference.norms import Norm

_LEAST_SHARE_SAVED = 0.03


class Verdict(NamedTuple):
    route: str | None
    saving: float
    """It is in microseconds."""
    objection: str | None


def _judge_attention(call: StandInCall) -> Verdict:
    given = call.arguments
    is_short = given["k"].shape[-3] <= KEY_TILE or given.get("cu_seqlens_k") is not None
    if given["activation"] == "softmax" and (given["causal"] or not is_short):
        return Verdict("fused", 0, "SDPA is as fast for a softmax with a mask or over long keys")
    return Verdict("fused", math.inf, None)


def judge(rewrite: Rewrite, policy: Policy) -> Verdict:
    if not (call := call_on_stand_ins(rewrite, imagine_h100=policy.only_report)):
        return Verdict(None, 0, "its sizes depend on data")
    route, is_attention = call.plan.route, "q" in call.arguments
    rows = math.prod(call.arguments["q"].shape[:-2] if is_attention else call.x.shape[:-1])
    if route != "fused":
        return Verdict(route, 0, call.plan.reason)
    is_decoding = policy.serves_few_rows and isinstance(call.plan.config, FewRowsConfig)
    if rows < FEWEST_ROWS and not is_decoding:
        return Verdict(route, 0, f"{rows} rows are too few")
    if is_attention:
        return _judge_attention(call)

    gpu, arrangements = hardware_of(call.device.index), _arrangements(call, rows)
    if not is_decoding and (objection := rival_region(rewrite.candidate, rows, call.training, gpu)):
        return Verdict(route, 0, objection)
    theirs = sum(split_time(problem, gpu) for problem in arrangements[0])
    ours = min(sum(estimate(problem, gpu) for problem in each) for each in arrangements)
    source = nodes.origin(rewrite.candidate.norms[0].x)
    is_stored = source.op == "placeholder" or "normfuse" in source.meta
    if rewrite.candidate.op is norm_linear and not is_stored:
        # Inductor could make the input inside its norm, as it does a residual sum.
        ours += streaming_time(call.x.nbytes, gpu)
    gains = theirs - ours > _LEAST_SHARE_SAVED * theirs
    return Verdict(route, theirs - ours, None if gains else "it would gain too little")


def _arrangements(call: StandInCall, rows: int) -> list[list[Problem]]:
    """Returns the forward GEMMs, for each of them that could take the norm."""
    given, dtype = call.arguments, call.dtype
    first, second = (given.get(f"weight{index}", given.get("weight")) for index in (1, 2))
    norm = Norm(given["norm"], given["norm_weight"], given["norm_bias"], given["eps"])
    in_first: list[Problem] = []
    in_second: list[Problem] = []
    if has_first := isinstance(first, Tensor):
        linear = InputLinear(call.x, first, None, given["residual"])
        wanted = Wanted(dtype, call.training or "return_prenorm" in given)
        in_first.append(linear.problem(dtype, wanted, given.get("post_residual")))
        in_second.append(linear.problem(dtype, None))
    if has_second := isinstance(second, tuple):
        projection = Projection(
            list(second), [], [False] * len(second), given["activation"] or "identity"
        )
        in_first.append(projection.problem(rows, call.training))
        in_second.append(projection.lazy_problem(rows, call.training, norm, dtype))
    return [in_first] * has_first + [in_second] * (has_second and "return_normed" not in given)
