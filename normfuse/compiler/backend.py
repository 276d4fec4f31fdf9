"""This is what `torch.compile(model, backend="normfuse")` calls."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from normfuse.compat.torch_private import inductor_backend
from normfuse.compiler.fuse import Policy, fuse_norms
from normfuse.ops.steps import checks

_REWRITE_ALL = "normfuse.rewrite_all"
_log = logging.getLogger("normfuse")


def backend(
    graph: GraphModule,
    example_inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """This `torch.compile` backend rewrites norms and their neighbours, then calls Inductor.

    `mode`, `options` and `name` are Inductor's. One more option, `"normfuse.rewrite_all": True`,
    makes every rewrite that is correct, on any device and whether or not it promises a gain.
    """
    options = dict(options or {})
    rewrite_all = options.pop(_REWRITE_ALL, False)
    checks.check_flag(_REWRITE_ALL, rewrite_all)
    for option in options:
        if option.startswith("normfuse"):
            raise ValueError(f"options has {option!r}; allowed: {_REWRITE_ALL!r}, and Inductor's")
    inductor = inductor_backend(mode, options, name)
    norms = fuse_norms(graph, Policy(bool(rewrite_all)))
    compiled = inductor(graph, example_inputs)
    for norm in norms:
        _log.info("normfuse: %s", norm)
    return compiled
