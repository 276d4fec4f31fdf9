"""Finds the kernels that a graph will launch, so that they compile while Inductor does."""

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from normfuse.compat.torch_private import on_real_tensors, tree_leaves, with_torch_functions
from normfuse.compiler.regions.aten import typical, value
from normfuse.launch.devices import reason_for_torch
from normfuse.launch.start import recording
from normfuse.ops.dispatch.pretending import RunningOn
from normfuse.ops.dispatch.registration import implementations
from normfuse.runtime.jit import Kernel
from normfuse.runtime.workers import compile_in_background


def compile_kernels_of(graph: Graph) -> None:
    kernels: list[Kernel] = []
    for node in graph.nodes:
        if node.op == "call_function" and node.target in implementations:
            first, *_ = (each for each in tree_leaves(value(node)) if isinstance(each, Tensor))
            if not reason_for_torch(first.device, torch.bfloat16):
                kernels += kernels_of(node, first.device)
    compile_in_background(kernels)


def kernels_of(call: Node, device: torch.device) -> list[Kernel]:
    """Runs one of our ops without data, at the sizes that are being compiled."""
    with on_real_tensors(), torch.no_grad(), recording(dry=True) as launches:
        args, kwargs = map_arg((call.args, call.kwargs), _without_data)  # type: ignore[arg-type]
        with with_torch_functions(), RunningOn(device):
            call.target(*args, **kwargs)  # type: ignore[operator]
    return [launch.kernel for launch in launches]


def _without_data(node: Node) -> object:
    fake = value(node)
    if isinstance(fake, Tensor):
        shape, strides = (list(map(typical, sizes)) for sizes in (fake.shape, fake.stride()))
        return torch.empty_strided(shape, strides, dtype=fake.dtype, device="meta")
    return typical(fake) if isinstance(fake, torch.SymInt) else fake
