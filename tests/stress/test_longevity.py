"""Many calls in one process, and many threads in one cache."""

import ctypes
import gc
import random
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import normfuse
from examples import adaln
from normfuse.planning import tuned
from normfuse.runtime import cache, jit
from tests.support import formulas, harness


def host_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_ten_thousand_calls_with_varying_rows_leak_nothing():
    x, weight = harness.randn(2, 20000, 256, device="cuda")
    weight, keys = weight[:256] / 16, harness.randn(1, 100, 2, 128, device="cuda", scale=0.1)
    modulated = adaln.make_arguments("cuda", 1, 20000, 256)
    calls = [
        lambda x: normfuse.linear_norm(x, weight),
        lambda x: normfuse.norm_linear(x, weight, norm="layer", activation="silu"),
        lambda x: normfuse.linear_norm_linear(x, weight, weight),
        lambda x: normfuse.rms_norm(x, 256),
        lambda x: normfuse.flash_norm_attention(x.view(1, -1, 2, 128), keys, keys),
        lambda x: normfuse.gemm(**modulated | {"x": x, "residual": x, "tokens": len(x)})[0],
    ]
    chance, seen = random.Random(0), set()

    def usage_after(count):
        for _ in range(count):
            rows = x[: chance.choice([chance.randint(1, 20000), chance.randint(1, 600)])]
            out = chance.choice(calls)(rows.detach().requires_grad_(chance.random() < 0.3))
            if out.requires_grad:
                out.backward(out.detach())
            seen.update(harness.launched())
            harness.launches.clear()
        del out
        tuned.forget_plans()  # It holds up to 1024 calls, and any number at a given moment.
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        torch.cuda.empty_cache()
        return host_bytes(), torch.cuda.memory_allocated(), len(jit.known_kernels())

    for rows in range(1, 20000):  # cuBLAS remembers thousands of shapes. That is not our leak.
        x[:rows] @ weight
    # The first calls compile, and fill the caches of plans, which are bounded.
    before, after = usage_after(15000), usage_after(10000)
    host, device, kernels = (b - a for a, b in zip(before, after, strict=True))
    print(f"10,000 calls grew host memory by {host} bytes and device memory by {device}")
    assert seen >= {"NormForward", "LazyPreNorm", "NormBackward", "attention_backward", "AdaLN"}
    assert host < 2 << 20 and device == kernels == 0


def test_four_threads_on_a_cold_cache(cache_folder):
    calls = [
        (normfuse.linear_norm, harness.linear_norm_inputs("cuda", 999, 72, 200)),
        (normfuse.norm_linear, harness.norm_linear_inputs("cuda", 999, 72, 200)),
        (normfuse.gdpa, harness.attention_inputs(normfuse.gdpa, "cuda", (2, 99), (2, 50))),
    ]
    torch.cuda.synchronize()
    start = threading.Barrier(4)

    def work(first):
        with torch.cuda.stream(torch.cuda.Stream()):
            start.wait()
            order = [(first + step) % len(calls) for step in range(len(calls))]
            results = {index: calls[index][0](**calls[index][1]) for index in order}
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(work, range(4)))
    assert len(list(cache.entries())) == len(calls)
    for index, (op, given) in enumerate(calls):
        formula, wide = getattr(formulas, op.__name__), {n: t.double() for n, t in given.items()}
        assert normfuse.explain(op, **given).route == "fused"
        for results in found:
            harness.assert_accurate(results[index], formula(**given), formula(**wide))
