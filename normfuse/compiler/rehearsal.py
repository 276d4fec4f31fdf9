"""Takes a copy of Dynamo's graph through both rewrites and autograd, and compiles nothing."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule

from normfuse.compat.torch_private import before_lowering, opaque_attention
from normfuse.compiler.fuse import NormReport, fuse_norms
from normfuse.compiler.policy import Policy
from normfuse.compiler.regions.absorb import RegionReport, absorb_regions

_POLICY = Policy(rewrite_all=False, only_report=True)


class Rehearsal(NamedTuple):
    norms: list[NormReport]
    regions: list[RegionReport]


def rehearse(module: GraphModule, inputs: Sequence[object]) -> Rehearsal:
    module, regions = copy.deepcopy(module), list[RegionReport]()
    norms = fuse_norms(module, _POLICY)
    for body in module.modules():
        if isinstance(body, GraphModule):
            for node in body.graph.find_nodes(
                op="call_function", target=F.scaled_dot_product_attention
            ):
                node.target = _attention_as_on_a_gpu
            body.recompile()

    def visit(lowered: GraphModule, is_backward: bool) -> None:
        for body in lowered.modules():
            if isinstance(body, GraphModule):
                which = "backward" if is_backward else "forward"
                regions.extend(absorb_regions(body.graph, _POLICY, which))

    before_lowering(visit)(module, inputs)
    return Rehearsal(norms, regions)


def _attention_as_on_a_gpu(
    query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object
) -> Tensor:
    """Elsewhere it may be spelled out in pointwise ops, which a region would seem to absorb."""
    if query.is_cuda or query.dim() != 4 or query.shape[-1] != value.shape[-1]:
        return F.scaled_dot_product_attention(query, key, value, *args, **kwargs)  # type: ignore[arg-type]
    kind = query.device.type
    is_autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if is_autocast else query.dtype
    return opaque_attention(query.to(dtype), key.to(dtype), value.to(dtype))
