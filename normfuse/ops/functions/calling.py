"""Calls `fusion(F.linear(x, weight), **keywords)`, fused if it can be and if that pays.

    record the function -> lower it to kernels -> plan -> run those, or else the function itself

Under `torch.compile`, Dynamo first turns the function into a graph, with its own guards. The same
steps then run on that graph, while autograd traces it. On the split route Inductor sees all of it.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normfuse.compat import torch_private
from normfuse.compat.torch_private import tree_flatten, tree_unflatten
from normfuse.extend.tracing import recording
from normfuse.extend.tracing.obstacles import NotForKernels, Unfusable, check_keywords
from normfuse.extend.tracing.recording import Recording
from normfuse.extend.tracing.region import Region, fuse
from normfuse.launch.devices import reason_for_torch
from normfuse.launch.layout import as_rows
from normfuse.ops.dispatch.records import tensors_in
from normfuse.ops.dispatch.registration import any_needs_grad, without_autocast
from normfuse.ops.functions import op
from normfuse.ops.functions.planning import describe, plan_region
from normfuse.ops.functions.products import MARKED_LINEARS, linears
from normfuse.ops.steps import routing
from normfuse.ops.steps.fp8_operands import gemm_inputs
from normfuse.ops.steps.gemm_arguments import checked_weights, refuse_dtensor
from normfuse.ops.steps.schema_types import PackedConfig, pack_config
from normfuse.planning.heuristics import Explanation
from normfuse.program.ir import parse
from normfuse.protocol.config import GemmConfig
from normfuse.reference.saturation import saturating_casts

Function = Callable[..., object]
Products = Callable[[Tensor, list[Tensor], PackedConfig, bool], list[Tensor]]


class FunctionCall(NamedTuple):
    """These are the checked arguments. `x` and the weights are as autocast would pass them on."""

    x: Tensor
    weights: list[Tensor]
    is_tuple: bool
    function: Function
    keywords: Mapping[str, object]
    config: PackedConfig
    fast_accum: bool

    def run(self, products: Products = linears) -> object:
        found = products(self.x, self.weights, self.config, self.fast_accum)
        return self.function(tuple(found) if self.is_tuple else found[0], **self.keywords)


def check_call(
    x: Tensor,
    weight: object,
    function: Function,
    keywords: Mapping[str, object],
    config: GemmConfig | None,
    fast_accum: bool,
) -> FunctionCall:
    packed_config = pack_config(config)
    refuse_dtensor(x)
    inputs = gemm_inputs(x, fast_accum)
    weights = [inputs.cast(each) for each in checked_weights(inputs, weight, x.shape[-1])]
    is_tuple = isinstance(weight, (tuple, list))
    if not torch.compiler.is_dynamo_compiling():  # Its own Dynamo would trace our recording.
        function = torch_private.uncompiled(function)
    return FunctionCall(
        inputs.cast(x), weights, is_tuple, function, keywords, packed_config, fast_accum
    )


def call_function(call: FunctionCall) -> object:
    def run() -> object:
        return (
            call.run(MARKED_LINEARS)
            if torch.compiler.is_dynamo_compiling()
            else _call_eagerly(call)
        )

    if torch.compiler.is_dynamo_compiling():
        return torch_private.call_after_dynamo(_fusing, run)
    return _call_eagerly(call)


@torch_private.never_compiled
def _call_eagerly(call: FunctionCall) -> object:
    if torch_private.is_transformed():
        traced = _Traced(Explanation("torch", "a torch.func transform is active"), call.x.device)
        return _finish(traced, call.run)
    return _finish(_trace_call(call), call.run)


def _fusing(graph: Function) -> Function:
    def run(*args: object) -> object:
        if not args:  # After a graph break it is no graph, but the eager call.
            return graph()
        like = max(tensors_in(args), key=Tensor.dim)
        traced = _trace(like, lambda _: graph(*args), is_compiled=True)
        return _finish(traced, lambda: graph(*args))

    return run


def explain_function(call: FunctionCall) -> Explanation[GemmConfig]:
    traced = _trace_call(call)
    if traced.region is None:
        return traced.plan
    names = {
        id(leaf): name + "".join(map(str, path))
        for name, value in call.keywords.items()
        for path, leaf in torch_private.tree_flatten_with_path(value)[0]
    }
    labels = [names.get(id(tensor), "captured") for tensor in traced.inputs]
    return dataclasses.replace(traced.plan, program=describe(traced.region, labels))


class _Traced(NamedTuple):
    plan: Explanation[GemmConfig]
    device: torch.device
    region: Region | None = None
    inputs: Sequence[Tensor] = ()
    leaves: Sequence[object] = ()
    """These are the function's results, with `_FUSED` for each that the region computes."""
    structure: Any = None
    is_refused: bool = False


_FUSED = object()


def _trace_call(call: FunctionCall) -> _Traced:
    def run(recorder: Recording) -> object:
        try:
            return call.run(lambda *args: _recorded_products(recorder, args))
        except TypeError:
            check_keywords(call.function, call.keywords)
            raise
        except Exception as error:
            if torch_private.is_from_dynamo(error):
                raise Unfusable("it calls code that has its own torch.compile") from None
            raise

    return _trace(call.x, run, is_compiled=torch.compiler.is_compiling())


def _recorded_products(recorder: Recording, args: Sequence[object]) -> list[Tensor]:
    with torch_private.without_torch_functions():
        products: list[Tensor] = recorder.call(MARKED_LINEARS, args, {})
    return products


def _trace(like: Tensor, run: Callable[[Recording], object], is_compiled: bool) -> _Traced:
    recorder = Recording(like, {MARKED_LINEARS: linears})
    try:
        with recorder:
            result = run(recorder)
        leaves, structure = tree_flatten(result)
        _check_results(leaves)
        outputs = [leaf for leaf in leaves if recorder.is_stand_in(leaf)]
        region = _region_of(recorder, outputs)
    except Unfusable as obstacle:
        return _unfused(obstacle, recorder)
    marked = [_FUSED if recorder.is_stand_in(leaf) else leaf for leaf in leaves]
    plan = plan_region(region, recorder.inputs, is_compiled)
    return _Traced(plan, region.x.device, region, recorder.inputs, marked, structure)


def _unfused(obstacle: Unfusable, recorder: Recording) -> _Traced:
    x, *_ = recorder.inputs
    is_refused = not isinstance(obstacle, NotForKernels)
    if is_refused:
        plan: Explanation[GemmConfig]
        plan = Explanation("torch", f"the function is not fused, because {obstacle}")
    elif reason := reason_for_torch(x.device, x.dtype):
        plan = Explanation("torch", reason)
    else:
        plan = Explanation("split", str(obstacle))
    if any(config for _, _, config, _ in (node.args for node in recorder.whole_calls)):
        raise routing.cannot_pin(plan.reason) from None
    return _Traced(plan, x.device, is_refused=is_refused)


def _check_results(leaves: Sequence[object]) -> None:
    """A stand-in must not get out inside some object."""
    for leaf in leaves:
        if not isinstance(
            leaf, (Tensor, int, float, str, type(None), torch.SymInt, torch.SymFloat)
        ):
            raise Unfusable(f"it returns a {type(leaf).__name__}")


def _region_of(recorder: Recording, outputs: Sequence[Tensor]) -> Region:
    key, known = tuple(map(id, outputs)), recorder.step.conclusions
    if key not in known:
        with recording.lock:
            try:
                products, *_ = recorder.whole_calls
                nodes = list(map(recorder.node_of, outputs))
                known[key] = fuse(recorder.graph, products, nodes, _launch)
            except Unfusable as obstacle:
                known[key] = obstacle.with_traceback(None)
    if isinstance(known[key], Unfusable):
        raise type(known[key])(str(known[key]))
    region: Region = known[key]
    return region


def _finish(traced: _Traced, run_unfused: Callable[[], object]) -> object:
    if traced.region is None or not takes_op(traced.plan, traced.device):
        routing.announce(traced.device, traced.plan, on_any_device=traced.is_refused)
        may_cast = traced.region is None or traced.region.casts_to_fp8
        with saturating_casts() if may_cast else nullcontext():
            return run_unfused()
    # The graph has autocast's conversions in it already.
    is_autocast = traced.device.type != "meta" and torch.is_autocast_enabled(traced.device.type)
    with without_autocast(traced.device) if is_autocast else nullcontext():
        outputs = iter(traced.region.run(traced.inputs))
    leaves = [next(outputs) if leaf is _FUSED else leaf for leaf in traced.leaves]
    return tree_unflatten(leaves, traced.structure)


def takes_op(plan: Explanation[GemmConfig], device: torch.device) -> bool:
    """`meta` tensors may stand for those of a GPU, which only the op can know."""
    return plan.route == "fused" or (device.type == "meta" and plan.route != "split")


def _launch(
    x: Tensor,
    weights: list[Tensor],
    config: PackedConfig,
    fast_accum: bool,
    program: str,
    tensors: list[Tensor],
    floats: list[float],
    integers: list[int],
) -> list[Tensor]:
    for_backward = any_needs_grad([x, *weights, *tensors])
    arguments = op.Arguments(
        x=as_rows(x),
        weights=list(weights),
        config=config and list(config),
        program=program,
        tensors=list(tensors),
        floats=list(floats),
        integers=list(integers),
        for_backward=for_backward,
        fast_accum=fast_accum,
    )
    outputs, parsed = op.gemm_program(arguments), parse(program)
    each = len(outputs) * parsed.parts // len(weights)
    return [out for index, out in enumerate(outputs) if index % each < len(parsed.outputs)]
