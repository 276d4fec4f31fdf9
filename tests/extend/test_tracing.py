"""What tracing makes of a function: its program, the reason that it has none, or an error."""

import types

import pytest
import torch
import torch.nn.functional as F

import normfuse
from tests.support.programs.function_checks import check_exactly
from tests.support.programs.functions import FUNCTIONS, arguments_for, heads, plainly


def inputs(function, dtype=torch.float32):
    return arguments_for(function, "cpu", dtype)


def listing(function, **keywords):
    given = inputs(lambda p, tile: None, torch.bfloat16)
    if "tile" in function.__code__.co_varnames:
        keywords["tile"] = given["tile"]
    return normfuse.explain(
        normfuse.gemm, given["x"], given["weight"], fusion=function, **keywords
    ).program


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class WithGradInside(Reversed):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            return x.detach() * 2


def with_a_hook(p):
    y = p * 2
    if y.requires_grad:
        y.register_hook(lambda grad: grad * 3)
    return y


def through_a_view(p):
    y = p * 2
    y[..., :8] = 0
    return y


def filled(p):
    y = torch.zeros(p.shape)
    y += p
    return y


UNSUPPORTED = {
    "cumsum": lambda p: p.cumsum(-1) + 1,
    "sort": lambda p: p.sort(-1).values,
    "mm": lambda p: p.flatten(0, 1).T @ p.flatten(0, 1),
    "flip": lambda p: p.flip(-1),
    "roll across rows": lambda p: p.roll(1, 1),
    "roll to move columns": lambda p: heads(p).roll(4, -1),
    "amax across rows": lambda p: p.amax(0),
    "mean over rows, other than for an output": lambda p: p - p.mean((0, 1)),
    "sum over other rows": lambda p: p.sum(0),
    "sum over other columns": lambda p: heads(p).sum(-2),
    "indices of max": lambda p: p * p.max(-1, keepdim=True).indices,
    "a part of the columns": lambda p: p[..., :64] * 2,
    "lgamma": lambda p: p * p.square().sum(-1, keepdim=True).lgamma(),
    "item": lambda p: p / p.detach().abs().max().item(),
    "nonzero|index": lambda p: p[p > 0],
    "float64": lambda p: p.double().exp(),
    "int64": lambda p: p * (p > 0).sum(-1, keepdim=True),
    "cat": lambda p: torch.cat([p, -p], -1),
    "mixes rows and columns": lambda p: p.reshape(-1, 64).softmax(-1),
    "rows or widths differ": lambda triple: triple[0].mean(-1, keepdim=True) * triple[1],
    "autograd.Function": lambda p: StraightThrough.apply(p * 4),
    "requires_grad": with_a_hook,
    "through a view": through_a_view,
    "fills a new tensor": filled,
    "no output depends": lambda p, tile: tile * 2,
}


@pytest.mark.parametrize("words", UNSUPPORTED)
def test_what_cannot_be_fused_is_right_and_named(words, programs, monkeypatch):
    arguments = inputs(UNSUPPORTED[words])
    check_exactly(arguments)
    assert not programs()
    arguments["x"].requires_grad_()
    explanation = normfuse.explain(normfuse.gemm, **arguments)
    assert explanation.route == "torch" and explanation.program is None
    assert any(each in explanation.reason for each in words.split("|")), explanation.reason
    with pytest.raises(ValueError, match="config pins the fused route, but the function"):
        normfuse.gemm(**arguments, config=normfuse.GemmConfig())
    monkeypatch.setenv("NORMFUSE_STRICT", "1")
    with pytest.raises(RuntimeError, match=r"NORMFUSE_STRICT.*not fused"):
        normfuse.gemm(**arguments)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("function", [StraightThrough, Reversed, WithGradInside])
def test_a_custom_backward_is_never_lost(function, backend, programs):
    torch.compiler.reset()
    call = torch.compile(normfuse.gemm, backend=backend) if backend else normfuse.gemm
    arguments = inputs(lambda p: function.apply(p * 4))
    with torch.no_grad():  # This makes the calls known.
        check_exactly(arguments, call, trains=False)
    assert programs()
    check_exactly(arguments, call)


@pytest.mark.gpu
def test_on_a_gpu_it_warns(launches):
    arguments = arguments_for(lambda p: p.cummax(-1).values, "cuda")
    with pytest.warns(UserWarning, match="it uses cummax"):
        assert torch.equal(normfuse.gemm(**arguments), plainly(**arguments)) and not launches


def misshapen(p, columns):
    return p + columns[:-1]  # This line.


def branching(p):
    if p.sum() > 0:  # This line.
        return p
    return -p


def writing(p, tile):
    tile += p  # This line.
    return tile


def writing_a_view(p, tile):
    tile[0].zero_()  # This line.
    return p + tile


def writing_out(p, tile):
    return torch.add(p, 1, out=tile)  # This line.


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (misshapen, r"\[3, 43, 256\], \[255\]"),
        (branching, "branches on a tensor's data"),
        (writing, "writes in place to one of its inputs"),
        (writing_a_view, "writes in place"),
        (writing_out, "writes in place"),
    ],
)
@pytest.mark.parametrize(
    "op", [normfuse.gemm, lambda **given: normfuse.explain(normfuse.gemm, **given)]
)
def test_a_mistake_names_its_line_and_changes_nothing(function, words, op):
    arguments, fresh = inputs(function), inputs(function)
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=rf"{words}.*test_tracing.py, line \d+: .* # This line"
        ):
            op(**arguments)
    assert all(torch.equal(v, fresh[k]) for k, v in arguments.items() if torch.is_tensor(v))


def test_a_missing_or_unknown_keyword_names_the_function():
    arguments = inputs(misshapen)
    with pytest.raises(TypeError, match=r"unexpected.*'extra'.*line \d+: def misshapen"):
        normfuse.gemm(**arguments, extra=1)
    del arguments["columns"]
    with pytest.raises(TypeError, match=r"missing.*'columns'.*line \d+: def misshapen"):
        normfuse.gemm(**arguments)


def test_the_functions_own_error_comes_through():
    with pytest.raises(ZeroDivisionError):
        normfuse.gemm(**inputs(lambda p: p * (1 / 0)))
    assert torch.ones(1).add(1).item() == 2


def test_no_edit_is_served_by_an_old_program(programs):
    cell, settings = {"F": F}, types.SimpleNamespace(factors=[2.0], gate=False)
    cell |= {"settings": settings, "offset": torch.zeros(256)}
    exec(
        "def f(p): return (F.silu(p) if settings.gate else p) * settings.factors[0] + offset", cell
    )
    edits = [
        lambda: None,
        lambda: settings.factors.insert(0, 3.0),
        lambda: setattr(settings, "gate", True),
        lambda: cell["offset"].add_(1),
        lambda: cell.update(offset=torch.ones(3, 1, 256)),
        lambda: cell.update(F=types.SimpleNamespace(silu=F.gelu)),
        lambda: exec("def f(p): return -p", cell),
    ]
    for count, edit in enumerate(edits, start=1):
        edit()
        check_exactly(inputs(cell["f"]), trains=False)
        assert len(programs()) == count


def test_numbers_are_not_compiled_in(programs):
    def function(p, scale, eps, count):
        return F.layer_norm(p * scale, p.shape[-1:], eps=eps).clamp(max=count) / scale

    for numbers in ((1.0, 1e-5, 1), (0.5, 0.1, 2), (3, 0.5, 0.5)):
        keywords = dict(zip(("scale", "eps", "count"), numbers, strict=True))
        check_exactly(inputs(lambda p: None) | keywords | {"fusion": function}, trains=False)
    assert len(programs()) == 3 and len(set(programs())) == 1


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda p: 0.5 * p * (1 + torch.erf(p / 1.41421)), "activate(product, gelu)"),
        (
            lambda p: p / 2 * (1 + torch.tanh(0.79788456 * (p + 0.044715 * p**3))),
            "activate(product, gelu_tanh)",
        ),
        (lambda p: p / (1 + torch.exp(-p)), "activate(product, silu)"),
        (FUNCTIONS["spelled GELU backward"], "slope(v1, gelu)"),
        (lambda p: p.sigmoid() * (1 + p * (1 - p.sigmoid())), "slope(product, silu)"),
        (lambda p: p * torch.sigmoid(1.702 * p), "sigmoid("),
        (lambda p: p * torch.sigmoid(1.001 * p), "sigmoid("),
        (lambda p: p * p.sigmoid().detach(), "sigmoid("),
    ],
)
def test_a_spelled_out_activation_is_recognised_and_nothing_else(function, expected):
    assert expected in listing(function)


def test_the_listing_shows_rounds_and_what_is_kept():
    def backward(p, tile):
        x_hat = tile * 0.5
        return p - x_hat * (p * x_hat).mean(-1, keepdim=True) - p.mean(-1, keepdim=True)

    first, second = listing(backward).split("round 2:")
    assert first.count("row_sum") == 2 and "tile(tile)" in first and "store" in second
    assert first.strip().endswith("keeps product in float32, v1 in bfloat16")


def test_only_a_rounding_that_is_asked_for_is_made():
    assert "cast" not in listing(lambda p, tile: F.rms_norm(p, [256]) + tile)
    assert "cast" in listing(lambda p, tile: p.float().exp().bfloat16() + tile)
