"""What a benchmark case is, and the pieces that the suites build theirs from."""

import importlib.util
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from normfuse.tools.timing import Contender, device_times

ADS_ROWS = 262144
ADS_SHAPES = (256, 256), (512, 512), (1024, 512), (512, 1024), (1024, 1024)
HAS_QUACK = importlib.util.find_spec("quack") is not None

_BEYOND_L2_BYTES = 200 << 20


@dataclass(frozen=True)
class Target:
    """A figure computed from the contenders' times, and the least, or most, that it should be."""

    figure: str
    compute: Callable[[Mapping[str, float]], float]
    on_h100: float | None
    on_h200: float | None = None
    is_ceiling: bool = False

    def bound(self, gpu: str) -> float | None:
        return self.on_h200 if "H200" in gpu and self.on_h200 is not None else self.on_h100


@dataclass(frozen=True)
class Trial:
    """A case with its tensors made."""

    contenders: Mapping[str, Contender]
    route: str
    agrees_with: str | None
    """The contender whose result `"normfuse"` must match."""
    timer: Callable[[Mapping[str, Contender]], dict[str, float]] = device_times
    weighed: tuple[str, ...] = ()
    """The contenders whose peak memory is measured too, as `"name, MB"`."""
    exact: torch.Tensor | None = None
    """The result's first rows in fp32. Given these, the accuracy rule takes the match's place."""
    derived: Callable[[Mapping[str, float]], Mapping[str, float]] = lambda _: {}
    """It adds columns to the contenders' times."""


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    build: Callable[[], Trial]
    targets: tuple[Target, ...]


def hidden_share(times: Mapping[str, float]) -> float:
    """It is NaN where the norm is too small, beside the GEMM or the gain, to explain that gain."""
    share = (times["unfused"] - times["normfuse"]) / times["norm"]
    is_meaningful = times["norm"] >= 0.08 * times["cuBLAS"] and share <= 1.5
    return share if is_meaningful else math.nan


def hidden(on_h100: float | None, on_h200: float | None = None) -> Target:
    return Target("hidden", hidden_share, on_h100, on_h200)


def speedup(over: str, least: float | None) -> Target:
    """Over the fastest contender whose name is `over`, with or without more words."""

    def compute(times):
        rivals = [time for name, time in times.items() if name.split()[0] == over]
        return min(rivals, default=math.nan) / times["normfuse"]

    return Target(f"× {over}", compute, least)


def within(over: str, percent: float) -> Target:
    return speedup(over, 1 / (1 + percent / 100))


def randn(*shape, dtype=torch.bfloat16, scale=1.0):
    return torch.randn(shape, device="cuda", dtype=dtype).mul_(scale)


def rotating(*shape, dtype=torch.bfloat16):
    """Picks, by the call's number, among enough random tensors that none stays in L2."""
    count = min(8, math.ceil(_BEYOND_L2_BYTES / (math.prod(shape) * dtype.itemsize)))
    copies = [randn(*shape, dtype=dtype) for _ in range(count)]
    return lambda call: copies[call % count]


def copies_beyond_l2(nbytes):
    return max(math.ceil(_BEYOND_L2_BYTES / nbytes), 4)


def graph_times(contenders, calls):
    """Times each contender's first `calls` calls as one CUDA graph. Returns the time for one."""

    def captured(contender):
        contender(0)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in range(calls):
                contender(call)
        return lambda _: graph.replay()

    replays = {name: captured(contender) for name, contender in contenders.items()}
    return {name: time / calls for name, time in device_times(replays).items()}


def inductor(function):
    return torch.compile(function, fullgraph=True, dynamic=False)


def torch_norm(norm, z, weight=None, bias=None):
    if norm == "layer":
        return torch.nn.functional.layer_norm(z, z.shape[-1:], weight, bias)
    y = torch.nn.functional.rms_norm(z, z.shape[-1:], weight, 1e-5)
    return y if bias is None else y + bias
