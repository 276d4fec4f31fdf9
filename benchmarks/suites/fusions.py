"""The examples of fusions from outside the package, beside `torch.compile` of their formulas."""

from functools import partial

import torch

import normfuse
from benchmarks.case import Case, Trial, inductor, speedup
from examples import adaln, own_activation, qk_norm_rope
from normfuse.tools.workload import Workload


def beside_compiled(op, make, *sizes, training=False):
    with torch.set_grad_enabled(training):
        workload = Workload(op, (), make("cuda", *sizes))
    compiled = inductor(workload.eager)
    contenders = {
        "normfuse": lambda _: workload.run(workload.op),
        "torch.compile": lambda _: workload.run(compiled),
    }
    return Trial(contenders, str(workload.explanation), "torch.compile")


def cases():
    def case(group, name, *arguments, **options):
        build = partial(beside_compiled, *arguments, **options)
        return Case(group, name, build, (speedup("torch.compile", None),))

    rope = normfuse.gemm, qk_norm_rope.make_arguments
    yield case("QK-norm with RoPE", "32768×1024×(1024, 512)", *rope, 8, 4096, 1024, 8, 4)
    yield case("QK-norm with RoPE", "32768×2048×(2048, 1024)", *rope, 8, 4096, 2048, 16, 8)
    for width in (768, 1024):
        yield case(
            "adaLN", f"65536×{width}×{width}", normfuse.gemm, adaln.make_arguments, 64, 1024, width
        )
    mlp = normfuse.norm_linear, own_activation.mlp_arguments, 65536, 512
    attention = normfuse.flash_norm_attention, own_activation.attention_arguments, 512, 512
    for training, label in ((False, "forward"), (True, "step")):
        yield case(
            "own activation", f"norm_linear 65536×512×2048, {label}", *mlp, training=training
        )
        name = f"flash_norm_attention, 512 of 512 queries, H=2, {label}"
        yield case("own activation", name, *attention, training=training)
