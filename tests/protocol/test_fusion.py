"""A fusion that breaks the protocol gets an error that names the method."""

import argparse
import dataclasses
from typing import NamedTuple

import pytest
import torch

import normfuse
from normfuse import fusion

X, WEIGHT = torch.ones(8, 64).bfloat16(), torch.ones(256, 64).bfloat16()
TWO_TILES = normfuse.GemmConfig(cluster_n=2)


class Arguments(NamedTuple):
    y: fusion.OutputTile
    addend: fusion.InputTile | None
    rows: fusion.OutputRows | None
    table: fusion.Table | None


def copy(self, tile, arguments):
    for chunk in tile.chunks:
        arguments.y.store(chunk, tile.accumulator(chunk))


def define(**members):
    members = {"Arguments": Arguments, "finish": copy} | members
    return dataclasses.dataclass(frozen=True)(type("Mine", (fusion.Fusion,), members))()


def before_copy(action):
    return lambda self, tile, arguments: (action(tile, arguments), copy(self, tile, arguments))[1]


def branch_on_data(tile, arguments):
    if tile.accumulator(0)[0] > 0:
        pass


class Forgetful:
    def visit(self, piece):
        pass


ZERO = fusion.row_constant
IN_FINISH = {
    "did not store all of y": lambda self, tile, a: a.y.store(0, tile.accumulator(0)),
    "returned a value": lambda self, tile, a: tile.accumulator(0),
    "positional argument": lambda self, tile: None,
    "chunk 0 again": before_copy(lambda tile, a: a.y.store(0, tile.accumulator(0))),
    "OutputTile.store got float": before_copy(lambda tile, a: a.y.store(0, 1.0)),
    "accumulator got chunk 9": before_copy(lambda tile, a: tile.accumulator(9)),
    "only a paired fusion": before_copy(lambda tile, a: tile.accumulator(0, 1)),
    "exchanged_values is 0": before_copy(lambda tile, a: tile.reduce_rows(ZERO(0))),
    "no attribute 'bias'": before_copy(lambda tile, a: a.bias),
    "(?i:bool|runtime|dynamic)": before_copy(branch_on_data),
}


@pytest.mark.parametrize("words", IN_FINISH)
def test_a_fault_in_finish(words):
    with pytest.raises(RuntimeError, match=rf"(?s)Mine\.finish failed.*{words}"):
        mine = define(finish=IN_FINISH[words])
        normfuse.precompile(normfuse.gemm, X, WEIGHT, fusion=mine, config=TWO_TILES)


@pytest.mark.parametrize(
    ("action", "given", "words"),
    [
        (lambda t, a: a.addend.load(0), {"addend": X @ WEIGHT.T}, "did not load all of addend"),
        (lambda t, a: a.addend.load(1), {"addend": X @ WEIGHT.T}, "each once, in order"),
        (lambda t, a: None, {"rows": True}, "did not store all of rows"),
        (lambda t, a: a.table.load(ZERO(0), 0), {"table": X}, "integer row values"),
        (lambda t, a: t.gather_rows(ZERO(0)), {}, "take all that Tile.gather_rows yields"),
        (lambda t, a: t.reduce_rows(t.accumulator(0)), {}, r"reduce_rows got \(2, 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_misused_operand(action, given, words):
    mine = define(finish=before_copy(action), exchanged_values=1)
    with pytest.raises(RuntimeError, match=rf"Mine\.finish failed.*{words}"):
        normfuse.precompile(normfuse.gemm, X, WEIGHT, fusion=mine, config=TWO_TILES, **given)


@pytest.mark.parametrize(
    ("scan", "words"), [(None, r"Mine\.start_scan failed"), (Forgetful, r"Forgetful\.visit failed")]
)
def test_a_fault_in_a_scan(scan, words):
    mine = define(scans_input=True, start_scan=lambda self, leading: scan and scan())
    with pytest.raises(RuntimeError, match=words):
        normfuse.precompile(normfuse.gemm, X, WEIGHT, fusion=mine)


def test_a_good_fusion_compiles_after_a_failed_one():
    with pytest.raises(RuntimeError):
        normfuse.precompile(normfuse.gemm, X, WEIGHT, fusion=define(finish=lambda *_: 1 / 0))
    assert "HGMMA" in normfuse.precompile(normfuse.gemm, X, WEIGHT, fusion=define())[0].sass()


def declaring(**kinds):
    return {"Arguments": NamedTuple("Arguments", list(kinds.items()))}


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"finish": fusion.Fusion.finish}, "abstract method '?finish"),
        ({"Arguments": dict}, r"Mine\.Arguments must be a NamedTuple"),
        (declaring(y=torch.Tensor), r"Mine\.Arguments\.y is annotated.*OutputTile"),
        (declaring(x=fusion.OutputTile), r"Mine\.Arguments\.x has a name"),
        (declaring(bias=fusion.ColumnVector | None), r"Mine\.Arguments has no output"),
        ({"exchanged_values": 3}, r"Mine\.exchanged_values is 3"),
        ({"paired": lambda self: True}, r"Mine\.paired is <bound method"),
        ({"chunk_width": 16}, r"Mine\.chunk_width is 16"),
        ({"scans_input": True}, r"Mine\.start_scan is missing"),
        ({"__annotations__": {"gain": object}, "gain": X.dtype}, r"Mine\.gain is a dtype"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_the_declarations(members, words):
    with pytest.raises(TypeError, match=words):
        normfuse.gemm(X, WEIGHT, fusion=define(**members))


def test_state_outside_the_fields_is_refused():
    mine = define()
    object.__setattr__(mine, "gain", 2)
    with pytest.raises(TypeError, match=r"Mine\.gain must be a field"):
        normfuse.gemm(X, WEIGHT, fusion=mine)


@pytest.mark.parametrize(
    ("members", "x", "words"),
    [
        ({}, X, "must be defined, as the tensors are on cpu"),
        ({}, X.clone().requires_grad_(), "must be defined, as an input needs a gradient"),
        ({"reference": lambda self, x, w, a: x @ w.T}, X, "returned 1 values; it must return y, r"),
        ({"reference": lambda self, x, w, a: (x, None)}, X, r"returned \[8, 64\] for y"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_the_reference(members, x, words):
    with pytest.raises(RuntimeError, match=rf"Mine\.reference {words}"):
        normfuse.gemm(x, WEIGHT, fusion=define(**members))


def test_an_error_in_the_reference_keeps_its_type_and_names_the_method():
    def reference(self, x, weight, arguments):
        raise torch.OutOfMemoryError("no room")

    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)no room.*Mine\.reference"):
        normfuse.gemm(X, WEIGHT, fusion=define(reference=reference))


GAIN = torch.nn.Parameter(torch.ones(256))


def scaled_by(get_gain):
    return lambda self, x, weight, arguments: (x @ weight.T * get_gain(self), None)


def in_closure(held):
    return {"reference": scaled_by(lambda self: getattr(held, "weight", held))}


@pytest.mark.parametrize(
    "members",
    [
        {"reference": scaled_by(lambda self: GAIN)},
        {"reference": scaled_by(lambda self: self.gain), "gain": GAIN},
        in_closure(GAIN * 2),
        in_closure(torch.nn.RMSNorm(256)),
        in_closure(argparse.Namespace(weight=GAIN)),
    ],
    ids=["global", "attribute", "closure", "module", "object"],
)
def test_a_tensor_that_would_miss_its_gradient_is_refused(members):
    with pytest.raises(TypeError, match=r"Mine reaches a tensor of shape \[256\].*gradient"):
        normfuse.gemm(X, WEIGHT, fusion=define(**members))


def test_a_constant_tensor_may_be_reached():
    y = normfuse.gemm(X, WEIGHT, fusion=define(**in_closure(GAIN.detach() * 2)))
    assert torch.equal(y, X @ WEIGHT.T * 2)
