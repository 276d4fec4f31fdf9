"""Each promising tiling of a problem, and its split route. The cost model is fitted to these.

A case's route is its `Problem`, as JSON. `tests/planning/measured/` keeps a file for each card.
"""

import itertools
import json
from functools import partial

import torch
import torch.nn.functional as F

import normfuse
from benchmarks.case import Case, Target, Trial, copies_beyond_l2, graph_times, randn, rotating
from benchmarks.suites import fp8
from examples import epilogues
from normfuse import GemmConfig
from normfuse.launch.devices import hardware_of
from normfuse.launch.start import recording
from normfuse.ops.steps.input_linear import InputLinear
from normfuse.ops.steps.norm_backward import Incoming, SavedRows, norm_backward
from normfuse.ops.steps.projecting import project
from normfuse.ops.steps.projection import Projection
from normfuse.planning import few_rows, heuristics, routes, tuned
from normfuse.planning.problem import Problem
from normfuse.reference.norms import Norm
from normfuse.tools.timing import device_times

_MOST_MULTIPLY_ADDS = 2**39
_ROWS = 400, 1300, 5000, 16384, 65536, 262144
_FEW_ROWS = 1, 16, 64, 128, 256
_TILES_TO_TRY = (
    (128, 256, False),
    *((m, n, True) for m in (128, 64) for n in (192, 128)),
    (64, 256, True),
)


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


def _backward(rows, k, width, is_x_hat, has_stream=False):
    grad, weight = rotating(rows, k), randn(k, width, scale=k**-0.5)
    stats = randn(2, rows, dtype=torch.float32).abs()
    saved = SavedRows(randn(rows, width), stats, is_x_hat, weight.dtype)
    norm = Norm("layer", randn(width), None, 1e-5)
    wanted = dict.fromkeys(("z",) if is_x_hat else ("z", "normed", "weight"), weight.dtype)
    stream = randn(rows, width) if has_stream else None
    return lambda call: norm_backward(
        norm, saved, Incoming([grad(call)], [weight], None, stream), **wanted
    )


def _backward_to_z(rows, k, width, streams):
    """The norm has no gain. Gradients arrive for its input, and with two streams for its output."""
    grad, weight = rotating(rows, k), randn(k, width, scale=k**-0.5)
    stats = randn(2, rows, dtype=torch.float32).abs()
    saved = SavedRows(randn(rows, width), stats, False, weight.dtype)
    norm, arriving = Norm("layer", None, None, 1e-5), randn(streams, rows, width)
    others = arriving[1] if streams > 1 else None, arriving[0]
    return lambda call: norm_backward(
        norm, saved, Incoming([grad(call)], [weight], *others), z=weight.dtype
    )


def _bare(rows, k, width, is_gated):
    """Around a norm that is already applied, `linear_norm_linear` runs these two."""
    x, weights = rotating(rows, k), [randn(width, k, scale=k**-0.5) for _ in range(1 + is_gated)]
    if is_gated:
        projection = Projection(weights, [], [False, False], "swiglu")
        return lambda call: project(x(call), projection, (rows,), training=False)
    residual, problem = randn(rows, width), Problem(rows, k, (width,), input_bytes=2)

    def run(call):
        config = routes.plan_gemm(hardware_of(0), "bfloat16", problem, None).config
        return InputLinear(x(call), *weights, None, residual).run(config)

    return run


def _function(function, rows, k, width):
    arguments = epilogues.make_arguments(function, "cuda", rows, k, width)
    return lambda _: normfuse.gemm(**arguments)


def _in_fp8(function, fast_accum, rows, k, width):
    arguments, _ = fp8.arguments_of(function, rows, k, width, fast_accum)
    return lambda _: normfuse.gemm(**arguments)


_SHORT = (256, 256), (384, 384), (576, 576), (768, 768), (1024, 512)
_NARROW = (128, 128), (512, 256), (1536, 384), (512, 512)
_SQUARES = (1024, 1024), (2048, 2048), (4096, 4096)
_OBLONGS = (512, 1024), (1024, 512), (768, 3072), (3072, 768), (6144, 2048), (2048, 6144)
_DECODERS = (1536, 2048), (2048, 3072), (4096, 6144), (768, 768), (8192, 1024)
_MLPS = (768, 3072), (1152, 4608), (2048, 8192)
_STREAMS = (768, 768), (3072, 768), (1152, 1152), (4608, 1152), (2048, 2048)
_rms_before = partial(_norm_before, norm="rms")
# Each has its call, its rows, and its pairs of K and N.
KINDS = {
    "LayerNorm after": (
        _norm_after,
        _ROWS,
        (*_SQUARES, *_OBLONGS, (1536, 1536), (4096, 2048), (8192, 1280), (5120, 5120), (640, 8192)),
    ),
    "residual and RMSNorm after": (
        partial(_norm_after, has_stream=True),
        _ROWS,
        (*_SQUARES, (6144, 2048), (3072, 768)),
    ),
    "RMSNorm before": (_rms_before, _ROWS, (*_SQUARES, *_OBLONGS[2:], (8192, 448))),
    "LayerNorm before": (partial(_norm_before, norm="layer"), _ROWS, (*_SQUARES, *_OBLONGS[2:4])),
    "backward": (partial(_backward, is_x_hat=True), _ROWS, (*_SQUARES, *_OBLONGS[2:4])),
    "backward, with h and the gain": (
        partial(_backward, is_x_hat=False),
        _ROWS,
        (*_SQUARES, *_OBLONGS[2:]),
    ),
    "short LayerNorm after": (_norm_after, _ROWS[1:5], (*_SHORT, *_NARROW, (1000, 1000))),
    "short residual and RMSNorm after": (
        partial(_norm_after, has_stream=True),
        _ROWS[1:5],
        (*_SHORT, *_NARROW),
    ),
    "short backward": (partial(_backward, is_x_hat=True), _ROWS[2:5], (*_SHORT, *_NARROW)),
    "backward, with a stream": (
        partial(_backward, is_x_hat=False, has_stream=True),
        _ROWS[2:5],
        (*_SHORT[:4], *_NARROW, (4096, 1024), (3072, 2048), (16384, 2048)),
    ),
    "SwiGLU": (partial(_bare, is_gated=True), (16384,), ((512, 1024), (1024, 3072), (2048, 8192))),
    "residual": (partial(_bare, is_gated=False), (65536,), (*_SHORT[:2], *_SQUARES[:2])),
    "few rows, RMSNorm before": (_rms_before, _FEW_ROWS, _DECODERS),
    "few rows, LayerNorm before": (
        partial(_norm_before, norm="layer"),
        _FEW_ROWS[1:3],
        (*_DECODERS[:2], (5120, 896)),
    ),
    "few rows, SwiGLU": (partial(_rms_before, parts=2), _FEW_ROWS, ((1536, 8960), (4096, 14336))),
    "few rows, bare": (_bare_before_a_norm, _FEW_ROWS, ((1536, 1536), (4096, 4096), (8192, 2048))),
}
for _streams, _name in enumerate(("backward, stream alone", "backward, two streams"), start=1):
    _sides = itertools.product((256, 512), repeat=2)
    KINDS[_name] = partial(_backward_to_z, streams=_streams), (262144,), tuple(_sides)
for _each, _shapes in (
    (epilogues.gelu_backward, _MLPS[:2]),
    (epilogues.swiglu_backward, ((1024, 3072), (2048, 8192))),
    (epilogues.dropout_add_norm, _STREAMS[:2]),
    (epilogues.sandwich_norm, _STREAMS[2:]),
    (epilogues.layer_norm_backward, _STREAMS[1:4]),
):
    KINDS[_each.__name__] = partial(_function, _each), (16384,), _shapes
for _each, _is_fast in itertools.product((fp8.scaled, fp8.add_norm_quantize), (True, False)):
    _name = f"FP8 {_each.__name__}" + ", fast_accum" * _is_fast
    KINDS[_name] = partial(_in_fp8, _each, _is_fast), (16384, 262144), _SQUARES
KINDS["FP8 SwiGLU"] = partial(_in_fp8, fp8.swiglu_by_groups, True), (16384,), _MLPS[2:]


def question_of(run, rows):
    """Returns it with its problem. With few rows, `linear_norm` goes on to its bare GEMM's."""
    with tuned.experimenting() as experiment, recording(dry=True):
        run(0)
    first, *_ = questions = list(experiment.options)
    question = questions[-1] if rows <= few_rows.MOST_ROWS and "reduces" in first.problem else first
    fields = json.loads(question.problem)
    del fields["dtype"]
    fields |= {"rows": rows, "k": fields.pop("depth"), "widths": tuple(fields["widths"])}
    return question, Problem(**fields)


def tilings_of(problem, gpu):
    """They are the planner's best few, and some that it may overlook."""
    if problem.rows <= few_rows.MOST_ROWS:
        least = min(problem.rows, 64) / 2
        tall = [c for c in few_rows.candidates(problem, gpu) if c.tile_m >= least]
        return [c for c in tall if c.cluster_k in (2, 3, 4, 6, 8)]
    configs = heuristics.shortlist(problem, gpu)[:4]
    for tile in _TILES_TO_TRY:
        tiles = problem.column_tiles(GemmConfig(*tile[:2], pingpong=tile[2]))
        clusters = [(2, 1), *[(1, min(tiles, 8))] * problem.reduces_rows]
        configs += (GemmConfig(*tile[:2], *cluster, tile[2]) for cluster in clusters)
    return [c for c in dict.fromkeys(configs) if c in heuristics.candidates(problem, gpu)]


def answering(question, answer, run, options, call):
    """`options` spares the planner from listing each question's again."""
    with tuned.experimenting() as experiment:
        experiment.options.update(options)
        experiment.answers[question] = answer
        result = run(call)
        options.update(experiment.options)
    return result


def each_tiling(kind, rows, k, width):
    make, *_ = KINDS[kind]
    run = make(rows, k, width)
    question, problem = question_of(run, rows)
    contenders, split = {"normfuse": run}, [None] * (not problem.instructions)
    for answer in (*split, *tilings_of(problem, hardware_of(0))):
        contenders[str(answer or "split")] = partial(answering, question, answer, run, {})

    is_few = rows <= few_rows.MOST_ROWS
    count = copies_beyond_l2(2 * problem.weight_rows * k) if is_few else 1
    x, weights = rotating(rows, k), [randn(problem.weight_rows, k) for _ in range(count)]
    contenders["cuBLAS"] = lambda call: F.linear(x(call), weights[call % count])
    timer = partial(graph_times, calls=count) if is_few else device_times
    defaults = Problem._field_defaults.items()
    fields = {n: value for n, value in problem._asdict().items() if (n, value) not in defaults}
    return Trial(contenders, json.dumps(fields), None, timer=timer)


def _against_the_best(times):
    return min(time for name, time in times.items() if name != "cuBLAS") / times["normfuse"]


def cases():
    for kind, (_, row_counts, shapes) in KINDS.items():
        for (k, width), rows in itertools.product(shapes, row_counts):
            if rows * k * width <= _MOST_MULTIPLY_ADDS and rows * max(k, width) <= 2**28:
                build = partial(each_tiling, kind, rows, k, width)
                target = Target("× the best", _against_the_best, None)
                yield Case(kind, f"{rows}×{k}×{width}", build, (target,))
