"""Seeded functions, made of all that a fusion may use, with ragged inputs for each."""

import random

import torch
import torch.nn.functional as F

UNARY = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "soft cap": lambda x: 3 * torch.tanh(x / 3),
    "softplus": F.softplus,
    "elu": F.elu,
    "relu2": lambda x: F.relu(x).square() / 2,
    "spelled gelu": lambda x: x * 0.5 * (1 + torch.erf(x * 0.7071067811865476)),
    "sin": torch.sin,
    "bell": lambda x: torch.exp(-x * x),
    "log": lambda x: torch.log(x * x + 1),
    "root": lambda x: (x * x + 1) ** 0.75,
    "squash": lambda x: x / (1 + x.abs()),
    "where": lambda x: torch.where(x > 0, x, x - x * x / 8),
    "clamp": lambda x: x.clamp(min=-20, max=20) * 0.5,
    "cast": lambda x: x.float().mul(1.5).to(x.dtype),
}
BINARY = {
    "add": torch.add,
    "sub": lambda a, b: torch.sub(a, b, alpha=0.5),
    "modulate": lambda a, b: a * (1 + 0.5 * b),
    "gate": lambda a, b: a * torch.sigmoid(b),
    "divide": lambda a, b: a / (2 + b * b),
    "gelu_backward": lambda a, b: torch.ops.aten.gelu_backward(a, b.to(a.dtype).expand_as(a)),
    "maximum": lambda a, b: torch.maximum(a, b - 12),
}


def _standardize(x):
    variance, mean = torch.var_mean(x, -1, keepdim=True)
    return (x - mean) / (variance + 0.1).sqrt()


REDUCING = {
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-5),
    "normalize": lambda x: F.normalize(x, dim=-1) * 8,
    "centre": lambda x: x - x.mean(-1, keepdim=True),
    "var_mean": _standardize,
    "amax": lambda x: x / (x.detach().abs().amax(-1, keepdim=True) + 1) * 3,
    "softmax": lambda x: x.softmax(-1) * (x.shape[-1] / 4),
    "two sums": lambda x: x + x.mean(-1, keepdim=True) * (x * x).mean(-1, keepdim=True).sigmoid(),
}


def _rotate_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _rotate_pairs(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def _rotate_a_part(x, cos, sin):
    size = x.shape[-1] // 2 // 16 * 16 or x.shape[-1]
    rotated = _rotate_halves(x[..., :size], cos[..., : size // 2], sin[..., : size // 2])
    return torch.cat([rotated, x[..., size:]], -1) if size < x.shape[-1] else rotated


ROTATIONS = {"halves": _rotate_halves, "pairs": _rotate_pairs, "a part": _rotate_a_part}
SUMMARIES = {
    "itself": lambda x: x,
    "in fp32": lambda x: x.float() if x.dtype.itemsize < 4 else x,
    "row mean": lambda x: x.square().mean(-1),
    "column sums": lambda x: x.sum((0, 1)),
    "column means": lambda x: x.flatten(0, 1).mean(0),
    "sample sums": lambda x: x.sum(1, keepdim=True),
}


class RandomFunction:
    def __init__(self, seed, device="cpu", dtype=None):
        self._random = pick = random.Random(seed)
        self._generator, self._device = torch.Generator().manual_seed(seed), device
        self._dtype = pick.choice([torch.bfloat16, torch.bfloat16, torch.float16])
        self._dtype = dtype or self._dtype
        batch, length = pick.choice([(1, 129), (3, 77), (5, 32), (2, 203), (40, 5), (131, 1)])
        self._head = pick.choice([None, None, 16, 32, 48, 64, 128])
        ragged = pick.choice([72, 200, 264, 301, 520, 1000, 1160])
        width = self._head * pick.choice([2, 3, 5, 9]) if self._head else ragged
        self._shape, k = (batch, length, width), pick.choice([40, 100, 136, 264])
        self._is_pair = pick.random() < 0.15 and self._head != 48
        weights = [self._randn(width, k, scale=k**-0.5) for _ in range(1 + self._is_pair)]
        self.arguments = {
            "x": self._randn(batch, length, k),
            "weight": tuple(weights) if self._is_pair else weights[0],
            "fusion": self,
        }
        self.names, self._reductions = [], 0
        self._steps = [self._step(place) for place in range(pick.randint(2, 6))]
        extras = pick.sample(sorted(SUMMARIES), pick.choice([0, 1, 1, 2]))
        self._extras = [(name, pick.randrange(len(self._steps))) for name in extras]
        self.names += extras

    def __repr__(self):
        return f"{self._shape} {self._dtype}: {', '.join(self.names)}"

    def __call__(self, product, **tensors):
        values = [F.silu(product[0]) * product[1] if self._is_pair else product]
        for step in self._steps:
            values.append(step(values, tensors))
        return values[-1], *(SUMMARIES[name](values[place]) for name, place in self._extras)

    def _randn(self, *shape, scale=1.0, dtype=None):
        values = torch.randn(shape, generator=self._generator) * scale
        return values.to(self._device, dtype or self._dtype)

    def _keyword(self, value):
        name = f"input{len(self.arguments)}"
        self.arguments[name] = value
        return name

    def _choose(self, table):
        self.names.append(name := self._random.choice(sorted(table)))
        return table[name]

    def _broadcast_shape(self):
        batch, length, width = self._shape
        by_rows = [(batch, length, 1), (batch, 1, 1), (batch, 1, width), (1, length, width)]
        shape = self._random.choice([self._shape, self._shape, (width,), (width,), (), *by_rows])
        self.names.append(f"with {list(shape)}")
        return shape

    def _step(self, place):
        pick, head = self._random, self._head
        kinds = ["unary", "input", "input", "earlier", "mask", "number"]
        kinds += ["row"] * 2 * (self._reductions < 2) + ["head", "rotate"] * bool(head)
        kind = pick.choice(kinds)
        if kind in ("unary", "row"):
            self._reductions += kind == "row"
            function = self._choose(UNARY if kind == "unary" else REDUCING)
            return lambda values, _: function(values[-1])
        if kind == "earlier":
            function, earlier = self._choose(BINARY), pick.randint(0, place)
            return lambda values, _: function(values[-1], values[earlier].tanh())
        if kind == "input":
            function, dtype = self._choose(BINARY), torch.float32 if pick.random() < 0.15 else None
            name = self._keyword(self._randn(*self._broadcast_shape(), dtype=dtype))
            return lambda values, tensors: function(values[-1], tensors[name])
        if kind == "mask":
            self.names.append("masked_fill")
            name = self._keyword(self._randn(*self._broadcast_shape() or [1]) > 0.8)
            is_whole = self.arguments[name].shape[-1] > 1
            if is_whole:
                return lambda values, tensors: values[-1].masked_fill(tensors[name], 0.25)
            return lambda values, tensors: torch.where(tensors[name], -values[-1], values[-1])
        if kind == "number":
            self.names.append("a number")
            name = self._keyword(pick.uniform(0.5, 1.5))
            return lambda values, tensors: values[-1] * tensors[name]

        if kind == "head":
            reduce, gain = self._choose(REDUCING), self._keyword(self._randn(head))
            self.names.append(f"over heads of {head}")

            def function(heads, tensors):
                return reduce(heads) * (1 + 0.5 * tensors[gain])
        else:
            rotate, angles = self._choose(ROTATIONS), self._randn(self._shape[1], 1, head // 2)
            cos, sin = self._keyword(angles.cos()), self._keyword(angles.sin())

            def function(heads, tensors):
                return rotate(heads, tensors[cos], tensors[sin])

        return lambda values, tensors: function(
            values[-1].unflatten(-1, (-1, head)), tensors
        ).flatten(-2)
