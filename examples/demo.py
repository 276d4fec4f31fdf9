"""Checks and times `linear_norm` beside PyTorch. Without a supported GPU, it shows what it can."""

import torch
import torch.nn.functional as F

import normfuse

WIDTH = 512


def unfused(x, weight):
    return F.layer_norm(F.linear(x, weight), (WIDTH,))


def fused(x, weight):
    return normfuse.linear_norm(x, weight, norm="layer")


def microseconds(function, *inputs, calls=50):
    function(*inputs)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        function(*inputs)
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / calls


def main():
    has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    device, rows = ("cuda", 262144) if has_gpu else ("cpu", 1024)
    torch.manual_seed(0)
    x = torch.randn(rows, WIDTH, device=device, dtype=torch.bfloat16)
    weight = torch.randn(WIDTH, WIDTH, device=device, dtype=torch.bfloat16) / WIDTH**0.5
    print(f"Linear and LayerNorm, {rows} rows of width {WIDTH}, bf16")
    print("Route:", normfuse.explain(normfuse.linear_norm, x, weight, norm="layer"))

    exact = unfused(x.double(), weight.double())
    ours, theirs = ((f(x, weight) - exact).norm() / exact.norm() for f in (fused, unfused))
    print(f"Error against float64: normfuse {ours:.2e}, PyTorch {theirs:.2e}")
    if not ours <= 2 * theirs:
        raise SystemExit("normfuse is less accurate than it should be")

    if has_gpu:
        print(f"Time on {torch.cuda.get_device_name()}:")
        for name, function in (
            ("linear alone", F.linear),
            ("PyTorch", unfused),
            ("normfuse", fused),
        ):
            print(f"  {name:<14}{microseconds(function, x, weight):6.0f} µs")
    else:
        large = torch.empty(262144, WIDTH, device="meta", dtype=x.dtype)
        size = len(normfuse.precompile(normfuse.linear_norm, large, weight, norm="layer")[0].cubin)
        print("There is no supported GPU, so that ran on the torch route and nothing was timed.")
        print(f"The real kernel was compiled for sm_90a ({size // 1024} KiB), but not run.")


if __name__ == "__main__":
    main()
