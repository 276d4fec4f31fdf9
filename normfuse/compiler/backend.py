"""This is what `torch.compile(model, backend="normfuse")` calls."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from normfuse.compat.torch_private import (
    has_promised_range,
    inductor_backend,
    inductor_setting,
    takes_list_of_passes,
    uses_cuda_graphs,
)
from normfuse.compiler.fuse import fuse_norms
from normfuse.compiler.graph.row_guards import guard_rows
from normfuse.compiler.inductor_pass import InductorPass, Passes
from normfuse.compiler.policy import Policy
from normfuse.launch.devices import reason_for_torch
from normfuse.ops.steps import checks

_REWRITE_ALL = "normfuse.rewrite_all"
_PASS = "post_grad_custom_pre_pass"
_log = logging.getLogger("normfuse")


def backend(
    graph: GraphModule,
    example_inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """This `torch.compile` backend rewrites norms, then calls Inductor with `InductorPass`.

    `mode`, `options` and `name` are Inductor's. One more option, `"normfuse.rewrite_all": True`,
    makes every rewrite that is correct, on any device and whether or not it promises a gain.
    """
    options = dict(options or {})
    rewrite_all = options.pop(_REWRITE_ALL, False)
    checks.check_flag(_REWRITE_ALL, rewrite_all)
    for option in options:
        if option.startswith("normfuse"):
            raise ValueError(f"options has {option!r}; allowed: {_REWRITE_ALL!r}, and Inductor's")
    options[_PASS] = _with_our_pass(options, InductorPass(rewrite_all=bool(rewrite_all)))
    inductor = inductor_backend(mode, options, name)
    serves_few_rows = uses_cuda_graphs(inductor)
    is_judged = not rewrite_all and any(map(_may_be_served, example_inputs))
    if is_judged and not any(map(has_promised_range, example_inputs)):
        guard_rows(graph, serves_few_rows)
    norms = fuse_norms(graph, Policy(bool(rewrite_all), serves_few_rows=serves_few_rows))
    compiled = inductor(graph, example_inputs)
    for norm in norms:
        _log.info("normfuse: %s", norm)
    return compiled


def _with_our_pass(options: Mapping[str, Any], ours: InductorPass) -> object:
    given = options.get(_PASS, inductor_setting(_PASS)) or []
    passes = list(given) if isinstance(given, (list, tuple)) else [given]
    if not any(isinstance(each, InductorPass) for each in passes):
        passes.append(ours)
    return passes if takes_list_of_passes() else Passes(passes)


def _may_be_served(value: object) -> bool:
    return isinstance(value, Tensor) and not reason_for_torch(value.device, torch.bfloat16)
