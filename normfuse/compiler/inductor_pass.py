"""`InductorPass` offers the rewrite after autograd to any compilation that Inductor ends."""

import functools
import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from torch.fx import Graph

from normfuse.compat.torch_private import donated_indices, inductor_setting, register_inductor_pass
from normfuse.compiler.ahead import compile_kernels_of
from normfuse.compiler.policy import Policy
from normfuse.compiler.regions.absorb import absorb_regions
from normfuse.compiler.regions.reuse import reuse_saved_tensors
from normfuse.compiler.regions.tables import store_tables
from normfuse.ops.steps import checks

_log = logging.getLogger("normfuse")


class InductorPass:
    """Lets each GEMM absorb the operations after it, in the forward and the backward graph.

    Use it as `options={"post_grad_custom_pre_pass": normfuse.InductorPass()}`. `rewrite_all` makes
    every rewrite that is correct, on any device and whether or not it promises a gain.
    """

    def __init__(self, *, rewrite_all: bool = False) -> None:
        checks.check_flag("rewrite_all", rewrite_all)
        register_inductor_pass(type(self))
        self._policy = Policy(rewrite_all)

    def __repr__(self) -> str:
        return f"InductorPass(rewrite_all={self._policy.rewrite_all})"

    def __call__(self, graph: Graph) -> None:
        if inductor_setting("emulate_precision_casts"):
            _log.info("normfuse: no region is fused, as each would skip eager's roundings")
        else:
            for region in absorb_regions(graph, self._policy):
                _log.info("normfuse: %s", region)
        store_tables(graph)
        compile_kernels_of(graph)
        reuse_saved_tensors(graph)

    def uuid(self) -> str:
        """Inductor's cache keys a graph by this, beside the GPU's name."""
        settings = [os.environ.get(name) for name in ("NORMFUSE_RESERVED_SMS", "NORMFUSE_ARCH")]
        return repr((_source_digest(), self._policy, settings, donated_indices()))


class Passes:
    """Runs the user's own passes, and then ours, where Inductor takes only one."""

    def __init__(self, passes: Sequence[Callable[[Graph], None]]) -> None:
        register_inductor_pass(type(self))
        self._passes = passes

    def __call__(self, graph: Graph) -> None:
        for each in self._passes:
            each(graph)

    def uuid(self) -> tuple[object, ...] | None:
        keys = tuple(getattr(each, "uuid", lambda: None)() for each in self._passes)
        return keys if all(keys) else None


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
