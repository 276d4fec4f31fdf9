"""Whole models under the backend, beside plain `torch.compile`, max-autotune and Liger's patch.

*Matmul* is the time that plain `torch.compile` spends in GEMM and attention kernels. The rest of
its time is *glue*.
"""

import copy
import importlib.util
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

import normfuse
from benchmarks.architectures import ARCHITECTURES, Workload
from benchmarks.case import Case, Target, Trial, speedup
from normfuse.tools.timing import model_times

WORKLOADS = {
    "step": ("Llama-1B", "Llama-8B", "Qwen3-0.6B", "DiT"),
    "AMP step": ("Qwen3-0.6B", "GPT-2", "DINOv2-base"),
    "inference": ("Llama-1B", "Llama-8B", "Qwen3-0.6B", "DINOv2-base", "DiT"),
}
COMPILERS = {
    "normfuse": {"backend": normfuse.backend},
    "torch.compile": {},
    # This is "max-autotune-no-cudagraphs". Its cache would keep choices that were timed in a crowd.
    "max-autotune": {
        "options": {
            "max_autotune": True,
            "coordinate_descent_tuning": True,
            "fx_graph_cache": False,
        }
    },
}
_HAS_LIGER = importlib.util.find_spec("liger_kernel") is not None
_MATMUL = re.compile(
    "gemm|nvjet|cutlass|cublas|xmma|fmha|flash|sdpa|wgrad|dgrad|fprop|cudnn::fusion"
)


def kernel_times(contender):
    """Returns each kernel of one call, in order, with its microseconds."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        contender(0)
        torch.cuda.synchronize()
    events = [each for each in profile.events() if each.device_type.name == "CUDA"]
    events.sort(key=lambda event: event.time_range.start)
    return [(event.name, event.device_time) for event in events]


def is_matmul(kernel):
    """Inductor names its own kernels after the ops around them."""
    return not kernel.startswith("triton") and bool(_MATMUL.search(kernel))


def matmul_time(contender, times):
    """A profiled call runs at higher clocks. Glue waits for memory, so its time carries over."""
    glue = sum(time for name, time in kernel_times(contender) if not is_matmul(name))
    return {"matmul": times["torch.compile"] - glue}


def in_a_loop_and_on_the_device(contenders):
    looped = model_times(contenders, backlog=False)
    return model_times(contenders, backlog=True) | {f"loop, {n}": t for n, t in looped.items()}


def with_liger(model):
    """Liger's own patch would change the classes, and so the other contenders too."""
    from liger_kernel.transformers import LigerRMSNorm, LigerSwiGLUMLP, liger_rotary_pos_emb

    patched = copy.deepcopy(model)
    for name, module in list(patched.named_modules()):
        if type(module).__name__.endswith("RMSNorm"):
            replacement = LigerRMSNorm(len(module.weight), module.variance_epsilon)
        elif type(module).__name__.endswith("MLP"):
            replacement = LigerSwiGLUMLP(model.config)
        else:
            continue
        replacement.load_state_dict(module.state_dict(), assign=True)
        patched.set_submodule(name, replacement)

    source = sys.modules[type(model).__module__]
    original = source.apply_rotary_pos_emb
    patched.register_forward_pre_hook(
        lambda *_: setattr(source, "apply_rotary_pos_emb", liger_rotary_pos_emb)
    )
    patched.register_forward_hook(lambda *_: setattr(source, "apply_rotary_pos_emb", original))
    return patched


def compare(name, mode, compilers=COMPILERS):
    workload = Workload(ARCHITECTURES[name], mode)

    def contender(model):
        return lambda _: workload.run(model)[0]

    contenders = {
        label: contender(torch.compile(workload.model, dynamic=False, **options))
        for label, options in compilers.items()
    }
    if _HAS_LIGER and (name, mode) == ("Llama-1B", "step"):
        contenders["Liger"] = contender(with_liger(workload.model))
    return Trial(
        contenders,
        "backend",
        None if workload.drops_out else "torch.compile",
        timer=in_a_loop_and_on_the_device,
        weighed=("normfuse", "torch.compile") * (mode != "inference"),
        exact=workload.first_sample_in_fp32(),
        derived=partial(matmul_time, contenders["torch.compile"]),
    )


def glue_removed(times, by="normfuse"):
    theirs = times["torch.compile"]
    return (theirs - times[by]) / (theirs - times["matmul"])


def _speedup_in_a_loop(over):
    def compute(times):
        return times.get(f"loop, {over}", math.nan) / times["loop, normfuse"]

    return Target(f"× {over} in a loop", compute, None if over == "max-autotune" else 1)


def _memory_ratio(times):
    return times["normfuse, MB"] / times["torch.compile, MB"]


def cases():
    for mode, names in WORKLOADS.items():
        for name in names:
            least = 0.3 if mode == "inference" else None if name == "Llama-8B" else 0.15
            targets = [Target("glue removed", glue_removed, least)]
            targets += speedup("torch.compile", 1), speedup("max-autotune", None)
            targets += map(_speedup_in_a_loop, ("torch.compile", "max-autotune", "Liger"))
            if mode != "inference":
                memory = Target("× the memory", _memory_ratio, 1.02, is_ceiling=True)
                targets += speedup("Liger", 1), memory
            yield Case(mode, name, partial(compare, name, mode), tuple(targets))


def first_calls(workloads=(("Llama-1B", "step"), ("GPT-2", "AMP step"), ("DiT", "inference"))):
    return {
        f"{name}, {mode}": {
            compiler: round(_first_call_seconds(name, mode, compiler), 1)
            for compiler in ("normfuse", "torch.compile")
        }
        for name, mode in workloads
    }


def _first_call_seconds(name, mode, compiler):
    """Times it in a new process, with every cache empty."""
    with tempfile.TemporaryDirectory() as empty:
        caches = "NORMFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
        environment = os.environ | {cache: f"{empty}/{cache}" for cache in caches}
        command = [sys.executable, "-m", "benchmarks.suites.models", name, mode, compiler]
        return float(subprocess.check_output(command, env=environment).split()[-1])


def _print_first_call(name, mode, compiler):
    workload = Workload(ARCHITECTURES[name], mode)
    torch.cuda.synchronize()
    start = time.perf_counter()
    workload.run(torch.compile(workload.model, **COMPILERS[compiler]))
    torch.cuda.synchronize()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    _print_first_call(*sys.argv[1:])
