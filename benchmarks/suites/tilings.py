"""Each promising tiling of a problem, and its split route. The cost model is fitted to these."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F

import normfuse
from benchmarks.case import Case, Target, Trial, copies_beyond_l2, graph_times, randn, rotating
from normfuse import GemmConfig
from normfuse.launch.devices import hardware_of
from normfuse.ops.steps.norm_backward import Incoming, SavedRows, norm_backward
from normfuse.planning import few_rows, heuristics, routes, tuned
from normfuse.planning.problem import Problem
from normfuse.reference.norms import Norm
from normfuse.tools.timing import device_times

_MOST_MULTIPLY_ADDS = 2**38
_ROWS = 400, 1300, 5000, 16384, 65536, 262144
_FEW_ROWS = 1, 16, 64, 128, 256
_COOPERATIVE = GemmConfig(128, 256, 2, 1, pingpong=False)


def _norm_after(rows, k, width, has_stream=False):
    x, weight, gain = rotating(rows, k), randn(width, k, scale=k**-0.5), randn(width)
    options = {"norm": "layer", "norm_weight": gain}
    if has_stream:
        options |= {"norm": "rms", "residual": randn(rows, width), "return_prenorm": True}
    return lambda call: normfuse.linear_norm(x(call), weight, **options)


def _norm_before(rows, k, width, norm, parts=1):
    x, gain = rotating(rows, k), randn(k)
    count = copies_beyond_l2(2 * parts * width * k) if rows <= few_rows.MOST_ROWS else 1
    weights = [randn(parts * width, k, scale=k**-0.5).chunk(parts) for _ in range(count)]
    options = {"norm": norm, "norm_weight": gain, "activation": "swiglu" if parts > 1 else None}
    return lambda call: normfuse.norm_linear(x(call), weights[call % count], **options)


def _bare_before_a_norm(rows, k, width):
    x, gain, residual = randn(rows, k), randn(width), randn(rows, width)
    weights = [randn(width, k, scale=k**-0.5) for _ in range(copies_beyond_l2(2 * width * k))]
    return lambda call: normfuse.linear_norm(x, weights[call], norm_weight=gain, residual=residual)


def _backward(rows, k, width, is_x_hat):
    grad, weight = rotating(rows, k), randn(k, width, scale=k**-0.5)
    stats = randn(2, rows, dtype=torch.float32).abs()
    saved = SavedRows(randn(rows, width), stats, is_x_hat, weight.dtype)
    norm = Norm("layer", randn(width), None, 1e-5)
    wanted = dict.fromkeys(("z",) if is_x_hat else ("z", "normed", "weight"), weight.dtype)
    return lambda call: norm_backward(
        norm, saved, Incoming([grad(call)], [weight], None, None), **wanted
    )


_REDUCES = {"reduces_rows": True}
_BACKWARD = _REDUCES | {"input_bytes": 2, "backward": True}
_SQUARES = (1024, 1024), (2048, 2048), (4096, 4096)
_OBLONGS = (512, 1024), (1024, 512), (768, 3072), (3072, 768), (6144, 2048), (2048, 6144)
_DECODERS = (1536, 2048), (2048, 3072), (4096, 6144), (768, 768), (8192, 1024)
# Each has its call, its problem's fields, its rows, and its pairs of K and N.
KINDS = {
    "LayerNorm after": (
        _norm_after,
        _REDUCES,
        _ROWS,
        (*_SQUARES, *_OBLONGS, (1536, 1536), (4096, 2048), (8192, 1280), (5120, 5120), (640, 8192)),
    ),
    "residual and RMSNorm after": (
        partial(_norm_after, has_stream=True),
        _REDUCES | {"input_bytes": 2, "output_bytes": 4},
        _ROWS,
        (*_SQUARES, (6144, 2048), (3072, 768)),
    ),
    "RMSNorm before": (
        partial(_norm_before, norm="rms"),
        {"scan": "rms"},
        _ROWS,
        (*_SQUARES, *_OBLONGS[2:], (8192, 448)),
    ),
    "LayerNorm before": (
        partial(_norm_before, norm="layer"),
        {"scan": "layer", "folds": True},
        _ROWS,
        (*_SQUARES, *_OBLONGS[2:4]),
    ),
    "backward": (
        partial(_backward, is_x_hat=True),
        _BACKWARD,
        _ROWS,
        (*_SQUARES, *_OBLONGS[2:4]),
    ),
    "backward, with h and the gain": (
        partial(_backward, is_x_hat=False),
        _BACKWARD | {"output_bytes": 4},
        _ROWS,
        (*_SQUARES, *_OBLONGS[2:]),
    ),
    "few rows, RMSNorm before": (
        partial(_norm_before, norm="rms"),
        {"scan": "rms"},
        _FEW_ROWS,
        _DECODERS,
    ),
    "few rows, SwiGLU": (
        partial(_norm_before, norm="rms", parts=2),
        {"scan": "rms", "activated": True, "paired": True},
        _FEW_ROWS,
        ((1536, 8960), (4096, 14336)),
    ),
    "few rows, bare": (
        _bare_before_a_norm,
        {},
        _FEW_ROWS,
        ((1536, 1536), (4096, 4096), (8192, 2048)),
    ),
}


def problem_of(kind, rows, k, width):
    _, fields, *_ = KINDS[kind]
    return Problem(rows, k, (width,), **fields)


def tilings_of(problem, gpu):
    """They are the planner's choice for each count of rows, and some that it may overlook."""
    if problem.rows <= few_rows.MOST_ROWS:
        tall = [c for c in few_rows.candidates(problem, gpu) if 4 * c.tile_m >= problem.rows]
        return [
            c
            for c in tall
            if c.cluster_k in (2, 3, 4, 6, 8) and c.tile_m < 4 * max(problem.rows, 5)
        ]
    configs = [heuristics.fastest(problem._replace(rows=rows), gpu) for rows in _ROWS]
    configs.append(_COOPERATIVE)
    if problem.reduces_rows:
        tiles = problem.column_tiles(GemmConfig())
        configs += GemmConfig(cluster_n=2), GemmConfig(cluster_m=2, cluster_n=2)
        configs += GemmConfig(cluster_n=min(tiles, 8)), GemmConfig(256, 128, 1, 2, pingpong=False)
    return [c for c in dict.fromkeys(configs) if c and heuristics.can_serve(problem, gpu, c)]


def answering(question, answer, run, options, call):
    """`options` spares the planner from listing each question's again."""
    with tuned.experimenting() as experiment:
        experiment.options.update(options)
        experiment.answers[question] = answer
        result = run(call)
        options.update(experiment.options)
    return result


def each_tiling(kind, rows, k, width):
    problem, gpu = problem_of(kind, rows, k, width), hardware_of(0)
    make, *_ = KINDS[kind]
    run, question = make(rows, k, width), routes.gemm_question(gpu, "bfloat16", problem)
    contenders = {"normfuse": run}
    for answer in (None, *tilings_of(problem, gpu)):
        contenders[str(answer or "split")] = partial(answering, question, answer, run, {})

    is_few = rows <= few_rows.MOST_ROWS
    count = copies_beyond_l2(2 * problem.weight_rows * k) if is_few else 1
    x, weights = rotating(rows, k), [randn(problem.weight_rows, k) for _ in range(count)]
    contenders["cuBLAS"] = lambda call: F.linear(x(call), weights[call % count])
    timer = partial(graph_times, calls=count) if is_few else device_times
    return Trial(contenders, str(heuristics.choose(problem, gpu)), None, timer=timer)


def _against_the_best(times):
    return min(time for name, time in times.items() if name != "cuBLAS") / times["normfuse"]


def cases():
    for kind, (_, _, row_counts, shapes) in KINDS.items():
        for (k, width), rows in itertools.product(shapes, row_counts):
            if rows * k * width <= _MOST_MULTIPLY_ADDS and rows * max(k, width) <= 2**28:
                build = partial(each_tiling, kind, rows, k, width)
                target = Target("× the best", _against_the_best, None)
                yield Case(kind, f"{rows}×{k}×{width}", build, (target,))
