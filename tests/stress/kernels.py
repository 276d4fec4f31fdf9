"""One call for each family of kernels, at any number of rows."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

import normfuse
from examples import adaln
from normfuse import GemmConfig
from normfuse.ops.steps.activation_backward import activation_backward
from normfuse.ops.steps.unfold import unfold
from normfuse.protocol.config import FewRowsConfig
from normfuse.reference.norms import Norm
from tests.support import fp8, harness


class Call(NamedTuple):
    op: Callable
    make: Callable
    """From the number of rows to the arguments."""
    trained: tuple[str, ...]
    kernels: set[str]

    def prepare(self, rows):
        """A function that returns the outputs and gradients."""
        given = self.make(rows)
        leaves = [t.requires_grad_() for name in self.trained for t in tree_leaves(given[name])]

        def run():
            outputs = tree_leaves(self.op(**given))
            if not leaves:
                return outputs
            detached = [output.detach() for output in outputs]
            return [*detached, *torch.autograd.grad(outputs, leaves, detached)]

        return run


def _linear_norm(width, config, rows):
    given = harness.linear_norm_inputs("cuda", rows, 256, width, extras=["residual", "norm_weight"])
    return given | {"norm": "layer", "config": config}


def _half_aligned(rows):
    """TMA can address rows of 188 in fp32, which `z` is, and not in bf16."""
    given = _linear_norm(188, GemmConfig(128, 96, 1, 2), rows)
    return given | {"residual": given["residual"].float(), "return_prenorm": True}


def _norm_linear(rows):
    given = harness.norm_linear_inputs("cuda", rows, 256, (256, 128), extras=harness.AFFINE)
    return given | {"norm": "layer", "config": GemmConfig(128, 128, 2, 1, False)}


def _few_rows(rows):
    given = harness.norm_linear_inputs(
        "cuda", rows // 64, 1160, (1032, 1032), extras=harness.AFFINE
    )
    return given | {"norm": "layer", "activation": "swiglu", "config": FewRowsConfig(64, 3)}


def _gated_pair(rows):
    grad, *inputs = (harness.randn(rows, 264, device="cuda") for _ in range(3))
    return {"activation": "swiglu", "grads": [grad], "inputs": inputs}


def _norm(width, rows):
    x = harness.randn(max(rows * 256 // width, 1), width, device="cuda")
    return {"x": x, "normalized_shape": width, "weight": harness.randn(width, device="cuda")}


def _candidates(rows):
    lengths = [(337 * index) % 1009 + 1 for index in range(max(rows // 512, 2))]
    given = harness.attention_inputs(normfuse.gdpa, "cuda", lengths, lengths, 4, 64, 2)
    counts = torch.tensor([length // 5 for length in lengths], device="cuda")
    return given | {"activation": "silu", "causal": True, "num_targets": counts}


def _attention(keys, activation, rows):
    lengths = [(37 * index) % 509 + 1 for index in range(max(rows // 256, 2))]
    op = normfuse.flash_norm_attention
    given = harness.attention_inputs(op, "cuda", lengths, (len(lengths), keys))
    return given | {"activation": activation}


def _unfold(_):
    (product, weight), (gain, shift) = (
        harness.randn(2, *n, device="cuda") for n in ((300, 72), (72,))
    )
    norm = Norm("layer", gain, shift, 0)
    return {"product": product, "weight": weight, "sums": product.float().sum(1), "norm": norm}


def _in_fp8(fast_accum, rows):
    given = fp8.arguments_for(fp8.add_norm_quantize, "cuda", rows, 400, 512)
    return given | {"fast_accum": fast_accum, "config": GemmConfig(128, 256, 1, 2, False)}


def _gemm_in_bytes(**arguments):
    """Few of PyTorch's ops take FP8."""
    codes, *others = normfuse.gemm(**arguments)
    return codes.view(torch.uint8), *others


_ATTENTION = ("q", "k", "v", "ln_weight"), {"attention", "attention_backward"}
_ROWWISE = ("x", "weight"), {"norm_forward", "norm_backward"}
partial = functools.partial
CALLS = {
    "cluster norm": Call(
        normfuse.linear_norm,
        partial(_linear_norm, 384, GemmConfig(cluster_n=3)),
        (),
        {"NormForward"},
    ),
    "norm through L2": Call(
        normfuse.linear_norm,
        partial(_linear_norm, 512, GemmConfig(cluster_n=2)),
        (),
        {"NormForward"},
    ),
    "unaligned output": Call(normfuse.linear_norm, _half_aligned, (), {"NormForward"}),
    "lazy pre-norm and its backward": Call(
        normfuse.norm_linear,
        _norm_linear,
        ("x", "norm_weight"),
        {"fold", "LazyPreNorm", "NormBackward"},
    ),
    "lazy pre-norm without a weight": Call(
        normfuse.norm_linear,
        lambda rows: (
            harness.norm_linear_inputs("cuda", rows, 576, 512) | {"config": GemmConfig(64, 256)}
        ),
        (),
        {"LazyPreNorm"},
    ),
    "few rows": Call(normfuse.norm_linear, _few_rows, (), {"few_rows_norm"}),
    "activation's backward": Call(activation_backward, _gated_pair, (), {"activation_backward"}),
    "standalone norm": Call(normfuse.layer_norm, partial(_norm, 1024), *_ROWWISE),
    "standalone norm in clusters": Call(normfuse.rms_norm, partial(_norm, 65536), *_ROWWISE),
    "attention": Call(normfuse.flash_norm_attention, partial(_attention, 128, "silu"), *_ATTENTION),
    "attention over long keys": Call(
        normfuse.flash_norm_attention,
        partial(_attention, 200, "softmax"),
        _ATTENTION[0],
        {"attention", "sweep", "norm_forward", "norm_backward"},
    ),
    "attention with candidates": Call(
        normfuse.gdpa, _candidates, ("q", "k", "v"), {"attention", "sweep"}
    ),
    "own fusion": Call(
        normfuse.gemm,
        lambda rows: adaln.make_arguments("cuda", rows // 64 + 1, 64, 256),
        (),
        {"AdaLN"},
    ),
    "FP8": Call(_gemm_in_bytes, partial(_in_fp8, False), (), {"Function"}),
    "FP8 with fast_accum": Call(_gemm_in_bytes, partial(_in_fp8, True), (), {"Function"}),
    "unfold": Call(unfold, _unfold, (), {"unfold"}),
}
PORTABLE_CALLS = [
    name
    for name in CALLS
    if not name.startswith(("few rows", "attention", "FP8", "standalone norm in"))
]
