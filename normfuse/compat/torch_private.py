"""Every use of PyTorch's private API is here, so that a new release can break only this file."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from traceback import FrameSummary
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node
from torch.nn.modules import module as torch_modules
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import (
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "FakeTensor",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

Function = TypeVar("Function", bound=Callable[..., object])

LAZINESS_QUERIES = Tensor.is_neg, Tensor._is_zerotensor
"""`is_lazy` makes these calls."""


class OpInterceptor(TorchDispatchMode):
    """While it is entered, `intercept` gets each op that reaches the dispatcher's Python key."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def intercept(
        self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> object:
        return self.intercept(op, args, kwargs or {})


@contextmanager
def on_real_tensors() -> Iterator[None]:
    """Suspends whatever is tracing or faking the ops, for a small computation of our own."""
    with torch._C.DisableTorchFunction(), unset_fake_temporarily(), _disable_current_modes():
        yield


def with_torch_functions() -> AbstractContextManager[object]:
    """Inside `on_real_tensors`, it lets a function mode of our own work."""
    return torch._C._EnableTorchFunction()  # type: ignore[attr-defined, no-any-return]


@contextmanager
def on_fake_tensors(like: Tensor | None) -> Iterator[None]:
    """Suspends whatever is tracing, and fakes the ops. `like` has the symbolic sizes, if any."""
    mode = (like is not None and torch._guards.detect_fake_mode(like)) or _own_fake_mode()
    log = logging.getLogger(FakeTensor.__module__)  # It would print what is then raised anyway.
    was_disabled, log.disabled = log.disabled, True
    try:
        with on_real_tensors(), mode:
            yield
    finally:
        log.disabled = was_disabled


@functools.cache
def _own_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def without_new_guards(fake: Tensor) -> AbstractContextManager[object]:
    """Working out a view's strides may test the sizes, which its result does not depend on."""
    shapes = getattr(fake, "fake_mode", _own_fake_mode()).shape_env
    return shapes.suppress_guards() if shapes else nullcontext()


def without_torch_functions() -> AbstractContextManager[object]:
    return torch._C.DisableTorchFunction()  # type: ignore[return-value]


def is_transformed() -> bool:
    """Tells whether a `torch.func` transform is active."""
    return torch._C._are_functorch_transforms_active()


def is_intercepted() -> bool:
    """Tells whether a dispatch mode, a `torch.func` transform or the JIT tracer is active."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_forward_grad_enabled() -> bool:
    return torch._C._is_fwd_grad_enabled()


def is_lazy(tensor: Tensor) -> bool:
    """Tells whether the tensor's memory lacks its values, which the dispatcher would write out."""
    return tensor.is_neg() or tensor._is_zerotensor()


def untracked_view(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns a view that autograd takes for a new tensor, and so lets the caller edit."""
    view: Tensor = torch.ops.aten._unsafe_view.default(tensor, shape)
    return view


def version(tensor: Tensor) -> int:
    return tensor._version


def storage_identity(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def written_arguments(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> Iterator[object]:
    """Yields the values that the op's schema says it writes."""
    for position, argument in enumerate(op._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            is_positional = not argument.kwarg_only and position < len(args)
            yield from tree_leaves(args[position] if is_positional else kwargs.get(argument.name))


def is_mutating(op: OpOverload) -> bool:
    return bool(op._schema.is_mutable)


def arguments_by_name(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """Returns a value for each argument of the op's schema, in its order."""
    declared = op._schema.arguments
    values = {each.name: kwargs.get(each.name, each.default_value) for each in declared}
    return values | {each.name: value for each, value in zip(declared, args, strict=False)}


def leave_autocast(entered: object) -> None:
    """Undoes the call with which a Dynamo graph has entered autocast."""
    torch.amp.autocast_mode._exit_autocast(entered)  # type: ignore[no-untyped-call]


def never_compiled(function: Function) -> Function:
    """Keeps Dynamo out of the function and its callees, without importing Dynamo."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def call_after_dynamo(
    wrap: Callable[[Callable[..., object]], Callable[..., object]],
    function: Callable[..., object],
) -> object:
    """Dynamo makes a graph of `function`, with guards. What runs later is `wrap(graph)`."""
    return dynamo_bypassing_wrapper(wrap, function)


def current_stream_handle(device_index: int) -> int:
    """It takes a tenth of the time of `torch.cuda.current_stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def constant(function: Function) -> Function:
    """Does what `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def inductor_backend(
    mode: str | None, options: dict[str, object], name: str | None
) -> Callable[..., Callable[..., object]]:
    named = {} if name is None else {"name": name}  # Only newer versions of torch have it.
    return torch._TorchCompileInductorWrapper(mode, options, None, **named)


def uses_cuda_graphs(inductor: Callable[..., object]) -> bool:
    """It takes what `inductor_backend` returns, which has merged the mode with the options."""
    from torch._inductor import config

    return bool(vars(inductor)["config"].get("triton.cudagraphs", config.triton.cudagraphs))


def register_inductor_pass(kind: type) -> None:
    """Inductor caches only graphs whose passes are of its own class, which is slow to import."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    CustomGraphPass.register(kind)


def inductor_setting(name: str) -> Any:
    from torch._inductor import config

    return getattr(config, name)


def stride_forcing_op() -> Callable[..., object]:
    """Returns the op `(tensor, strides)` whose result Inductor must put in memory."""
    from torch._inductor.inductor_prims import force_stride_order

    op: Callable[..., object] = force_stride_order
    return op


def donated_indices() -> list[int]:
    """Returns the places, among backward's inputs, of saved tensors that it may write over."""
    from torch._inductor.utils import get_donated_idxs

    return get_donated_idxs() or []


def is_whole_backward(graph: Graph) -> bool:
    """Forward has no tangents, and only an outermost graph has its inputs described."""
    from torch._functorch._aot_autograd.descriptors import TangentAOTInput

    described = (node.meta.get("desc") for node in graph.find_nodes(op="placeholder"))
    return any(isinstance(each, TangentAOTInput) for each in described)


def functionalized() -> Callable[..., Any]:
    """It takes an op that writes, and returns the op's result and then the written copies."""
    from torch._higher_order_ops.auto_functionalize import auto_functionalized

    return auto_functionalized


def takes_list_of_passes() -> bool:
    from torch._inductor import custom_graph_pass

    return hasattr(custom_graph_pass, "get_custom_graph_passes")


def has_promised_range(value: object) -> bool:
    """Tells whether `mark_dynamic` gave a size bounds, which no guard may then narrow."""
    ranges = getattr(value, "_dynamo_dynamic_range", ())
    return any(each.min is not None or each.max is not None for each in ranges)


def before_lowering(
    visit: Callable[[GraphModule, bool], None],
) -> Callable[..., Callable[..., object]]:
    """Returns a backend that does what Inductor does up to its passes after autograd.

    `visit` then gets each graph, and whether it is the backward one. It is run as that leaves it.
    """
    from torch._functorch import config
    from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.fx_passes.post_grad import view_to_reshape

    def interpret(module: GraphModule, _: object, **options: object) -> object:
        view_to_reshape(module)
        visit(module, bool(options.get("is_backward")))
        module.recompile()
        return make_boxed_func(module.forward)

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Any:
        with config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False):
            # Folding would also cut off every output that is on `meta`.
            patches = {"joint_graph_constant_folding": False}
            return compile_fx(module, inputs, interpret, patches)  # type: ignore[arg-type]

    return backend


def opaque_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """It is one op, forward and backward, on fake tensors of any device."""
    out: Tensor = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]
    return out


def cudnn_attention(
    qkv: Sequence[Tensor], *, wants_lse: bool, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Returns the output and the LSE. Tensors are `[B, H, L, D]`."""
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention.default
    out, lse, *_ = attend(*qkv, None, wants_lse, 0.0, is_causal, False, scale=scale)
    return out, lse


def cudnn_attention_backward(
    grad: Tensor, qkv: Sequence[Tensor], out: Tensor, lse: Tensor, *, is_causal: bool, scale: float
) -> Sequence[Tensor]:
    q, k, _ = qkv
    seed = q.new_empty((), dtype=torch.int64)  # Without dropout it is not read.
    lengths = None, None, q.shape[2], k.shape[2]
    gradients: Sequence[Tensor] = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        grad, *qkv, out, lse, seed, seed, None, *lengths, 0.0, is_causal, scale=scale
    )
    return gradients


def unscaled_fp8_product(x: Tensor, weight: Tensor, fast_accum: bool) -> Tensor:
    one = torch.ones((), dtype=torch.float32, device=x.device)
    return torch._scaled_mm(
        x, weight.T, one, one, out_dtype=torch.float32, use_fast_accum=fast_accum
    )


def graph_breaks() -> list[tuple[str, list[FrameSummary]]]:
    """Returns the reason and the user's stack for each break since Dynamo was last reset."""
    from torch._dynamo.utils import graph_break_reasons

    return [(str(found.reason), found.user_stack) for found in graph_break_reasons]


def uncompiled(model: Callable[..., object]) -> Callable[..., object]:
    original: Callable[..., object] = getattr(model, "_torchdynamo_orig_callable", model)
    # `functools.wraps` copies that attribute to a wrapper of the user's, which must stay.
    is_compiled = original is getattr(model, "__wrapped__", None)
    return original if is_compiled else getattr(model, "_orig_mod", model)


def is_from_dynamo(error: Exception) -> bool:
    return type(error).__module__ == "torch._dynamo.exc"


def is_erased(node: Node) -> bool:
    return node._erased


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    return bool(
        torch_modules._global_forward_hooks
        or torch_modules._global_forward_pre_hooks
        or torch_modules._global_backward_hooks
        or torch_modules._global_backward_pre_hooks
    )


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    """Unlike `named_parameters`, this includes those that are registered as `None`."""
    return module._parameters
