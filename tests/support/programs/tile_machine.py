"""Runs a program on the CPU as the kernel does: tile by tile, through the same interpreter.

Its operands check the protocol's rules, and hold junk wherever the kernel's may.
"""

import math

import torch
import torch.nn.functional as F

from normfuse.ops.dispatch.observers import PLAIN_TENSORS
from normfuse.ops.functions import calling, op, region_op
from normfuse.ops.functions.running import empty_outputs, run_in_torch
from normfuse.program.interpreter import interpret
from normfuse.program.staging import exchanged_values
from normfuse.reference import programs
from normfuse.reference.random_bits import random_bits
from normfuse.reference.saturation import cast

CHUNK, EXTRA_ROWS = 32, 3


def interpret_on_cpu(monkeypatch):
    """Sends every function that can be fused through the op, and the op through this module."""
    interpreted = []

    def run(program, x, segments, fast_accum=False):
        if type(x) not in PLAIN_TENSORS or x.is_meta:
            return run_in_torch(program, x, segments, fast_accum)
        interpreted.append(program)
        with torch.autocast("cpu", enabled=False):
            return [out for segment in segments for out in run_tiles(program, x, segment)]

    monkeypatch.setattr(calling, "takes_op", lambda plan, device: True)
    for module in (op, region_op):
        monkeypatch.setattr(module, "run_in_torch", run)
    return interpreted


class MustWait(Exception):
    """The tile needs what its peers have not sent yet. It starts over once they have."""


def run_tiles(program, x, segment):
    step = math.lcm(program.column_group, CHUNK)
    tile_width = step * max(1, 96 // step)
    products = [x.float() @ weight.float().T for weight in segment.weights]
    lefts, sent = range(0, segment.width, tile_width), []
    while True:
        outputs = [
            out.fill_(0 if out.dtype.itemsize == 1 else math.nan)
            for out in empty_outputs(program, x, segment)
        ]
        values = {**segment.inputs, **dict(zip(program.outputs, outputs, strict=True))}
        tiles = [Tile(program, products, left, tile_width, sent) for left in lefts]
        for tile in tiles:
            operands = {i: tile.operand(program.nodes[i], value) for i, value in values.items()}
            try:
                interpret(program, tile, operands, Machine(tile))
            except MustWait:
                continue
            for operand in operands.values():
                assert getattr(operand, "is_finished", True)
        if tiles[0].message is None:
            return outputs
        sent.append([(tile.columns, tile.message) for tile in tiles])


class Tile:
    """It holds all the rows at once, and a few past the last."""

    chunk_width = CHUNK

    def __init__(self, program, products, left, tile_width, sent):
        self.height, self.width = products[0].shape
        self.left, self.first_chunk, self.chunks = left, left // CHUNK, range(tile_width // CHUNK)
        self.columns, self.rows = min(tile_width, self.width - left), self.height + EXTRA_ROWS
        self._products, self._answers, self.message = products, iter(sent), None
        self._exchanged = exchanged_values(program)

    def cut(self, matrix, chunk):
        left = self.left + chunk * CHUNK
        part = matrix[:, left : left + CHUNK].float()
        return F.pad(part, (0, CHUNK - part.shape[1], 0, EXTRA_ROWS * (len(part) == self.height)))

    def accumulator(self, chunk, part=0):
        return self.cut(self._products[part], chunk)

    def masked(self, chunk, values, fill=0.0):
        return torch.where(torch.arange(CHUNK) < self.columns - chunk * CHUNK, values, fill)

    def gather_rows(self, *values):
        assert len(values) == self._exchanged
        if (answer := next(self._answers, None)) is None:
            self.message = list(values)
            raise MustWait
        return iter(answer)

    def operand(self, node, value):
        return value if node.op in ("scalar", "integer") else Operand(self, node, value)


class Operand:
    def __init__(self, tile, node, tensor):
        self._tile, self._op, self._tensor, self._seen = tile, node.op, tensor, []

    @property
    def is_finished(self):
        is_whole = sorted(self._seen) == list(self._tile.chunks)
        return is_whole or self._op in ("columns", "rows", "table", "seed", "store_rows")

    def load(self, *place):
        tile, tensor = self._tile, self._tensor
        if self._op == "rows":
            return tensor[torch.arange(tile.rows).clamp(max=tile.height - 1), None].float()
        if self._op == "table":
            rows, chunk = place
            picked = tensor[torch.as_tensor(rows).clamp(0, len(tensor) - 1).reshape(-1)]
            part = picked[:, chunk * CHUNK : (chunk + 1) * CHUNK].float()
            return F.pad(part, (0, CHUNK - part.shape[1]))
        (chunk,) = place
        if self._op == "seed":
            left = tile.left + chunk * CHUNK
            return random_bits(tensor, tile.rows, left + CHUNK)[:, left:]
        if self._op == "columns":
            return tile.cut(tensor[None], chunk)[:1]
        assert chunk == len(self._seen), "an input tile's chunks come once each, in order"
        self._seen.append(chunk)
        return tile.cut(tensor, chunk)

    def store(self, *arguments):
        tile, (*place, values) = self._tile, arguments
        if self._op == "store_rows":
            if tile.left == 0:
                self._tensor.copy_(values.expand(tile.rows, 1)[: tile.height, 0])
        else:
            self._write(*place, values.expand(tile.rows, CHUNK)[: tile.height])

    def add(self, chunk, values, mask=True):
        tile = self._tile
        values = values.expand(tile.rows, CHUNK)[: tile.height if mask else tile.rows]
        samples = len(torch.atleast_2d(self._tensor))
        self._write(chunk, values.unflatten(0, (samples, -1)).sum(1))

    def _write(self, chunk, values):
        self._seen.append(chunk)
        left = self._tile.left + chunk * CHUNK
        target = torch.atleast_2d(self._tensor)[:, left : left + CHUNK]
        target.copy_(cast(values[:, : target.shape[1]], target.dtype))


class Machine:
    def __init__(self, tile):
        self._tile = tile

    def row_values(self, number):
        return torch.full((1, 1), number)

    def whole_chunk(self, values):
        return values.expand(self._tile.rows, CHUNK)

    apply = staticmethod(programs.pointwise)
    keep_mask = staticmethod(programs.keep_mask)

    def table_rows(self, name, length=1, height=2**31):
        return 0 if name == "one" else torch.arange(self._tile.rows) // length % height

    def pack(self, values, dtype):
        return cast(values, getattr(torch, dtype))

    def hold(self, values, dtype):
        held = self.pack(values, dtype)
        torch.testing.assert_close(held.float(), values, rtol=0, atol=0, equal_nan=True)
        return held

    def separate(self):
        pass

    def widen(self, held):
        return held.float()

    def reduction(self, kind):
        return Reduction(self._tile, kind)

    def reduce_head(self, op, columns):
        head = torch.cat([chunk[:, offset : offset + 8] for chunk, offset in columns], 1)
        return head.sum(1, keepdim=True) if op == "sum" else head.amax(1, keepdim=True)

    def assemble(self, pairs):
        chunk = torch.zeros(self._tile.rows, CHUNK)
        for index, source in enumerate(pairs):
            if source is not None:
                (values, column), first = source, index // 2 * 8 + index % 2
                assert column % 8 < 2, "a lane can take only its own columns"
                chunk[:, first : first + 7 : 2] = values[:, column : column + 7 : 2]
        return chunk


class Reduction:
    def __init__(self, tile, kind):
        self._tile, self._kind, self._chunks = tile, kind, {}

    def add(self, chunk, values):
        assert chunk not in self._chunks
        self._chunks[chunk] = values

    def result(self):
        tile = self._tile
        values = torch.cat([self._chunks[chunk] for chunk in tile.chunks], 1)[:, : tile.columns]
        if self._kind != "moments":
            return values.sum(1, True) if self._kind == "sum" else values.amax(1, True)
        parts = list(tile.gather_rows(*torch.var_mean(values, 1, correction=0, keepdim=True)))
        mean = sum(count * own for count, (_, own) in parts) / tile.width
        squares = sum(count * (variance + (own - mean) ** 2) for count, (variance, own) in parts)
        return mean, squares / tile.width
