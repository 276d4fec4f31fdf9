"""Runs an op beside its formula, and holds outputs and gradients to the accuracy rule."""

import itertools
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import normfuse
from normfuse.kernels.gemm.spec import GemmSpec
from normfuse.kernels.sm90.attention.spec import AttentionSpec, BackwardSpec, Block, SweepSpec
from normfuse.kernels.sm90.few_rows.spec import FewRowsSpec
from normfuse.launch.devices import IMAGINED
from tests.support import formulas

_KINKS = {"relu": [0], "leaky_relu": [0], "hardswish": [-3, 3]}
_NORMS = "NormForward", "LazyPreNorm", "few_rows_norm", "norm_forward", "attention"
_NORM_BACKWARDS = "NormBackward", "norm_backward"
launches = []
ROOT = Path(__file__).parents[2]
AS_PLANNED = "fused or split, whichever `explain` says"


class Launch(NamedTuple):
    name: str
    config: object
    spec: object

    @staticmethod
    def of(spec):
        if isinstance(spec, GemmSpec):
            is_function = hasattr(spec.fusion, "program")
            is_named = getattr(spec.fusion, "norm", None) or spec.fusion_key or is_function
            return Launch(type(spec.fusion).__name__ if is_named else "GEMM", spec.config, spec)
        if isinstance(spec, FewRowsSpec):
            return Launch("few_rows_norm" if spec.norm else "few_rows", spec.config, spec)
        if isinstance(spec, AttentionSpec):
            return Launch("attention", normfuse.AttentionConfig(spec.cta_heads), spec)
        if isinstance(spec, BackwardSpec):
            return Launch.of(spec.attention)._replace(name="attention_backward", spec=spec)
        if isinstance(spec, SweepSpec):
            return Launch("sweep", None, spec)
        return Launch(str(spec).partition(" ")[0], None, spec)


def launched():
    return {launch.name for launch in launches}


def randn(*shape, device, dtype=torch.bfloat16, scale=1.0, mean=0.0):
    return (mean + scale * torch.randn(shape, device=device)).to(dtype)


def offset_by_one(tensor):
    """The same values, with a base pointer that is aligned only to one element."""
    storage = tensor.new_empty(tensor.numel() + 1)
    return storage[1:].view(tensor.shape).copy_(tensor)


def transposed(matrix):
    return matrix.T.contiguous().T


def assert_accurate(actual, eager, exact, name="output"):
    """At most twice eager's error, and four times in the worst row, plus 0.1% of the truth."""
    assert (actual.shape, actual.dtype) == (eager.shape, eager.dtype), name
    if not actual.numel():
        return
    assert actual.isfinite().all(), name
    rows = exact.detach().reshape(-1, exact.shape[-1])
    ours, theirs = ((t.detach().reshape(rows.shape) - rows).norm(dim=1) for t in (actual, eager))
    assert ours.norm() <= 2 * theirs.norm() + 1e-3 * rows.norm(), name
    assert ours.max() <= 4 * theirs.max() + 1e-3 * rows.norm(dim=1).max(), name


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def first_input(arguments):
    return arguments["x" if "x" in arguments else "q"]


def has_kernels(tensor):
    """Under the emulator the CPU has them too."""
    return tensor.is_cuda or tensor.device.index in IMAGINED


def route_of(op, arguments):
    """For sizes at which fusing pays."""
    x = first_input(arguments)
    if not has_kernels(x):
        return "torch"
    if op in (normfuse.rms_norm, normfuse.layer_norm):
        return "split"
    norms_first = op in (normfuse.norm_linear, normfuse.flash_norm_attention)
    stores_normed = arguments.get("return_normed") or x.dtype == torch.float32
    return "split" if norms_first and stores_normed else "fused"


def check(
    op, arguments, route=None, *, config=None, losses=None, frozen=(), call=None, backward=None
):
    """Check `op(**arguments)` without and with gradients, and return its outputs.

    `losses` picks the outputs that get a gradient, `frozen` the arguments that need none, and
    `call` stands in for the op, as its compiled form does. `backward` names the kernel that
    must take the norm's gradient, or attention's.
    """
    route = route if route and has_kernels(first_input(arguments)) else route_of(op, arguments)
    pinned = {"config": config} if config and route in ("fused", AS_PLANNED) else {}
    formula, call = getattr(formulas, op.__name__), call or op
    originals = [tensor.clone() for tensor in tensors_in(arguments)]

    def leaves(convert):
        return {
            name: tree_map_only(
                torch.Tensor,
                lambda t, n=name: (
                    convert(t.detach()).requires_grad_(n not in frozen)
                    if t.is_floating_point()
                    else t
                ),
                value,
            )
            for name, value in arguments.items()
        }

    def run_on_route(inputs):
        plan, before = normfuse.explain(op, **inputs, **pinned), len(launches)
        assert plan.route == route or (route is AS_PLANNED and plan.route != "torch"), plan
        outputs = call(**inputs, **pinned)
        norms = [
            (launch.name, launch.config)
            for launch in launches[before:]
            if launch.name in _NORMS or op is normfuse.gemm
        ]
        if route == "torch" or not all(t.numel() for t in tensors_in(arguments)):
            assert route != "torch" or not norms
        elif plan.route == "fused":
            assert norms[0][1] == plan.config is not None
        elif "q" in arguments:
            before, after = (arguments.get(switch, True) for switch in ("pre_norm", "post_norm"))
            expected = ["norm_forward"] * before + ["attention"] + ["norm_forward"] * after
            assert [name for name, _ in norms] == expected
        else:
            assert norms[0] == norms[-1] == ("norm_forward", None)
        return tree_leaves(outputs)

    inputs = leaves(lambda t: t), leaves(lambda t: t), leaves(lambda t: t.double())
    eager, exact = (tree_leaves(formula(**given)) for given in inputs[1:])
    with torch.no_grad():
        inferred = run_on_route(inputs[0])
    trained = run_on_route(inputs[0])
    for outputs in (inferred, trained):
        for index, results in enumerate(zip(outputs, eager, exact, strict=True)):
            assert_accurate(*results, f"output {index}")
    assert [t.requires_grad for t in trained] == [t.requires_grad for t in eager]
    smooth = _away_from_kinks(formula, inputs[2])
    with torch.autocast(first_input(arguments).device.type, enabled=False):
        _check_gradients(inputs, (trained, eager, exact), losses or range(len(eager)), smooth)
    if "q" in arguments and route != "torch" and arguments["q"].numel() * arguments["k"].numel():
        assert launched() & {"attention_backward", "sweep"}
    if backward and route != "torch":
        rivals = ("attention_backward", "sweep") if "q" in arguments else _NORM_BACKWARDS
        assert launched() & set(rivals) == {backward}

    for tensor, original in zip(tensors_in(arguments), originals, strict=True):
        assert torch.equal(tensor, original), "an input was modified"
    return inferred


def check_gemm_under_autocast(given):
    """With every input in fp32, as in mixed-precision training, gradients are those of bf16's."""

    def gradients(dtype):
        def leaf(t):
            return t.to(dtype, copy=True).requires_grad_() if t.is_floating_point() else t

        inputs = tree_map_only(torch.Tensor, leaf, given)
        with torch.autocast(given["x"].device.type, torch.bfloat16):
            outputs = tensors_in(normfuse.gemm(**inputs))
        torch.manual_seed(0)
        incoming = [torch.randn_like(out) for out in outputs]
        leaves = [t for t in tensors_in(inputs) if t.requires_grad]
        return torch.autograd.grad(outputs, leaves, incoming)

    for wide, narrow in zip(gradients(torch.float32), gradients(torch.bfloat16), strict=True):
        assert wide.dtype == torch.float32 and (wide - narrow).norm() < 0.02 * wide.norm()


def _away_from_kinks(formula, given):
    """For each activated output, where its input is too far from a kink for rounding to cross it.

    A crossing flips a slope, in eager as in a kernel, and which of them has more is down to luck.
    """
    if "q" in given or not (kinks := _KINKS.get(given.get("activation"))):
        return {}
    bare = {"activation": None, "return_prenorm": False, "return_normed": False}
    inputs = [u.detach() for u in tree_leaves(formula(**given | bare))]
    distances = [torch.stack([(u - kink).abs() for kink in kinks]).amin(0) for u in inputs]
    margins = [0.02 * u.square().mean().sqrt() for u in inputs]
    return dict(enumerate(map(torch.gt, distances, margins)))


def _check_gradients(inputs, outputs, losses, smooth):
    losses = [index for index in losses if outputs[1][index].requires_grad]
    incoming = [torch.randn_like(outputs[1][index]) * smooth.get(index, 1) for index in losses]
    originals = [grad.clone() for grad in incoming]
    names = [n for n, value in inputs[0].items() for t in tensors_in(value) if t.requires_grad]
    gradients = [
        torch.autograd.grad(
            [results[index] for index in losses],
            [tensor for tensor in tensors_in(given) if tensor.requires_grad],
            [grad.to(results[index].dtype) for index, grad in zip(losses, incoming, strict=True)],
            allow_unused=True,
            materialize_grads=len(losses) < len(results),
        )
        for given, results in zip(inputs, outputs, strict=True)
    ]
    for name, actual, eager, exact in zip(names, *gradients, strict=True):
        assert actual is not None, f"gradient of {name}"
        assert_accurate(actual, eager, exact, f"gradient of {name}")
    assert all(map(torch.equal, incoming, originals)), "an incoming gradient was modified"


def linear_norm_inputs(device, rows=333, k=136, width=264, dtype=torch.bfloat16, extras=()):
    """`extras` names the optional tensors to include."""
    leading = rows if isinstance(rows, tuple) else (rows,)
    kind = {"device": device, "dtype": dtype}
    optional = {
        "bias": lambda: randn(width, **kind),
        "norm_weight": lambda: randn(width, **kind, mean=1, scale=0.5),
        "norm_bias": lambda: randn(width, **kind),
        "residual": lambda: randn(*leading, width, **kind),
        "post_residual": lambda: randn(*leading, width, **kind),
    }
    return {
        "x": randn(*leading, k, **kind),
        "weight": randn(width, k, **kind, scale=max(k, 1) ** -0.5),
        **{name: optional[name]() for name in extras},
    }


def norm_linear_inputs(device, rows=333, k=136, width=264, dtype=torch.bfloat16, extras=()):
    """A tuple of widths gives tuples of weights and biases."""
    leading = rows if isinstance(rows, tuple) else (rows,)
    kind = {"device": device, "dtype": dtype}

    def each(make):
        return tuple(map(make, width)) if isinstance(width, tuple) else make(width)

    optional = {
        "bias": lambda: each(lambda n: randn(n, **kind)),
        "norm_weight": lambda: randn(k, **kind, mean=1, scale=0.5),
        "norm_bias": lambda: randn(k, **kind),
    }
    return {
        "x": randn(*leading, k, **kind, scale=2, mean=0.5),
        "weight": each(lambda n: randn(n, k, **kind, scale=max(k, 1) ** -0.5)),
        **{name: optional[name]() for name in extras},
    }


def chain_inputs(device, rows=333, sizes=(136, 264, 200), dtype=torch.bfloat16, extras=()):
    """Here the extra "bias" stands for both."""
    first = linear_norm_inputs(device, rows, *sizes[:2], dtype, extras)
    second = norm_linear_inputs(device, 1, *sizes[1:], dtype, {"bias"} & set(extras))
    for name in first.keys() & {"weight", "bias"}:
        first[f"{name}1"], first[f"{name}2"] = first.pop(name), second[name]
    return dict(sorted(first.items()))


def attention_inputs(
    op, device, queries, keys, heads=2, head_size=128, kv_heads=None, dtype=torch.bfloat16, margin=0
):
    """Each side is a dense `(batch, length)` or a list of lengths, between `margin` rows."""
    arguments, kind = {}, {"device": device, "dtype": dtype}
    for side, sizes, names in (("q", queries, "q"), ("k", keys, "kv")):
        if isinstance(sizes, list):
            offsets = list(itertools.accumulate(sizes, initial=margin))
            arguments[f"cu_seqlens_{side}"] = torch.tensor(
                offsets, device=device, dtype=torch.int32
            )
            sizes = (offsets[-1] + margin,)
        for name in names:
            count = heads if name == "q" else kv_heads or heads
            arguments[name] = randn(
                *sizes, count, head_size, **kind, scale=1 if name == "q" else 0.15
            )
    if op is normfuse.flash_norm_attention:
        for name, mean in (("ln_weight", 1), ("ln_bias", 0), ("rms_weight", 1)):
            arguments[name] = randn(heads * head_size, **kind, mean=mean, scale=0.3)
    return arguments


def switched(arguments, switches):
    """Sets the block's four switches, and drops the parameters of the norms that are off."""
    settings = dict(zip(Block._fields, map(bool, switches), strict=True))
    owners = {"ln_weight": "pre_norm", "ln_bias": "pre_norm", "rms_weight": "post_norm"}
    return {n: v for n, v in arguments.items() if settings.get(owners.get(n), True)} | settings


LAYOUTS = {
    "transposed": lambda t: transposed(t) if t.dim() == 2 else t,
    "last token": lambda t: torch.stack([torch.zeros_like(t), t], 1)[:, -1],
    "split": lambda t: torch.cat([t, t, t], -1).split(t.shape[-1], -1)[1],
    "offset": offset_by_one,
    "every other": lambda t: torch.stack([t, t], -1)[..., 0],
    "expanded": lambda t: t[:1].expand(t.shape) if t.dim() == 1 or len(t) == 336 else t,
}
AFFINE = ("bias", "norm_weight", "norm_bias")
EVERYTHING = (*AFFINE, "residual", "post_residual")
