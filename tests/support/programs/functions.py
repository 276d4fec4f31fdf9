"""Functions as people and autograd write them, which between them use all that can be fused."""

import inspect
import math

import torch
import torch.nn.functional as F

from examples import epilogues

aten = torch.ops.aten
BATCH, LENGTH, HEAD = 3, 43, 64


def heads(x, size=HEAD):
    return x.unflatten(-1, (-1, size))


def rotate_half(x):
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def transformers_rope(p, head_gain, angles):
    q = p.view(*p.shape[:2], -1, HEAD)
    wide = q.float()
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    q = (head_gain * wide.to(q.dtype)).transpose(1, 2)
    return q * angles.cos().unsqueeze(1) + rotate_half(q) * angles.sin().unsqueeze(1)


def in_place(p, tile, columns):
    p += columns
    z = p * 2
    z.add_(tile).tanh_()
    return F.silu(z + 1, inplace=True)


def quantize(p):
    scale = p.detach().abs().amax(-1, keepdim=True).float() / 127
    return (p / scale).round().clamp(-128, 127).to(torch.int8), scale


def log_sum_exp_loss(p, rows):
    return (torch.logsumexp(p, -1) * rows.squeeze(-1)).mean()


def spelled_gelu_backward(p, tile):
    cdf = 0.5 * (1 + torch.erf(tile * math.sqrt(0.5)))
    return p * (cdf + tile * torch.exp(-0.5 * tile * tile) / math.sqrt(2 * math.pi))


def native_layer_norm_backward(p, tile, rows, columns):
    statistics = rows.float() / 10, rows.float().abs() + 0.5
    wide = [each.float() if each.dtype.itemsize < 4 else each for each in (p, tile, columns)]
    grad, z, gain = (each.detach() for each in wide)
    mean, rstd = (each.detach().to(z.dtype) for each in statistics)
    return aten.native_layer_norm_backward(
        grad, z, p.shape[-1:], mean, rstd, gain, gain, [True] * 3
    )


def scaled_after_norm(p, columns, rows):
    h = F.rms_norm(p, columns.shape, columns, 1e-5) * rows
    return h / (h.abs().amax(-1, keepdim=True) + 1)


def ada_norm_backward(p, tile, by_sample):
    return p * (1 + by_sample), (p * tile).sum(1, keepdim=True), p.sum(1, keepdim=True)


FUNCTIONS = {
    "identity": lambda p: p,
    "broadcasts": lambda p, tile, columns, rows, by_sample, by_position, single, sample_scale: (
        (p + tile * columns) * rows + by_sample - by_position * single * sample_scale
    ),
    "masks": lambda p, mask, row_mask, column_mask: torch.where(
        mask & ~column_mask, p, 0.5 * p
    ).masked_fill(row_mask, 1.0),
    "a mask as output": lambda p, mask: (p.tanh(), (p.detach() * 0 > -1) ^ mask),
    "bytes in": lambda p, codes, columns: p + codes * columns / 64,
    "made from nothing": lambda p: (
        p * torch.arange(p.shape[-1], device=p.device).remainder(3) + torch.ones_like(p)
    ),
    "a number on the CPU": lambda p: p * torch.tensor(0.5),
    "in place": in_place,
    "exponentials": lambda p: p.exp2() + p.expm1() + p.sinh() + p.cosh() + 2.5**p,
    "logarithms": lambda p: (p * p + 1).log2() + (p * p).log1p() + (p * p + 2).log10(),
    "powers": lambda p: p**3 / 4 + (p * p + 1) ** -2 + (p * p + 1) ** -0.5 + (p * p + 1) ** 0.3,
    "waves": lambda p, rows: torch.sin(p) + torch.cos(p.float() + 1000 * rows.detach().float()),
    "smooth activations": lambda p: F.mish(p) + F.logsigmoid(p) + F.celu(p, 2) + F.softsign(p),
    "kinks": lambda p: (
        F.leaky_relu(p, 0.2) + F.hardswish(p) + F.hardsigmoid(p) + F.relu6(p) + F.hardtanh(p)
    ),
    "bounds": lambda p, tile: p.clamp(min=tile - 9).clamp_max(9) + torch.minimum(p, tile + 9),
    "steps": lambda p, codes: p + (codes / 4).floor() + (codes / 4).ceil() + (codes / 4).round(),
    "quotients": lambda p, codes: (
        p + codes.float().div(3, rounding_mode="trunc") + codes.float() % 7 + codes.float().sign()
    ),
    "three operands": lambda p, tile, columns: (
        torch.addcmul(p, tile, columns, value=0.5) + torch.lerp(p, tile, 0.3) + p.nan_to_num()
    ),
    "backward ops": lambda p, tile: (
        aten.tanh_backward(p, tile)
        + aten.sigmoid_backward(p, tile)
        + aten.threshold_backward(p, tile, 0)
        + aten.gelu_backward(p, tile, approximate="tanh")
        + aten.softplus_backward(p, tile, 1, 20)
    ),
    "more backward ops": lambda p, fixed: (
        aten.silu_backward(p.detach(), fixed)
        + aten.mish_backward(p.detach(), fixed)
        + aten.hardswish_backward(p, fixed)
        + aten.hardtanh_backward(p, fixed, -1, 1)
        + aten.leaky_relu_backward(p, fixed, 0.1, False)
        + aten.elu_backward(p, 1, 1, 1, False, fixed)
    ),
    "spelled GELU backward": spelled_gelu_backward,
    "softmax backward": lambda p, tile: aten._softmax_backward_data(
        p, tile.softmax(-1), -1, p.dtype
    ),
    "native LayerNorm backward": native_layer_norm_backward,
    "adaLN backward": ada_norm_backward,
    "statistics": lambda p: (p.std(-1), p.sum(-1), p.norm(p=1, dim=-1), p.amin(-1).detach()),
    "three rounds": lambda p, columns: F.normalize(
        F.rms_norm(p.log_softmax(-1), [256]) + columns, dim=-1
    ),
    "a loss": log_sum_exp_loss,
    "a total": lambda p: p.square().mean(),
    "scaled by its maximum": lambda p: p / p.abs().amax(-1, keepdim=True),
    "a norm, scaled by its maximum": scaled_after_norm,
    "a signed maximum after a factor": lambda p, rows: (
        (p * (p.square().mean(-1, keepdim=True) * rows)).amax(-1) + p.detach().abs().sum(-1) / 256
    ),
    "a norm of an input": lambda p, tile: p + F.layer_norm(tile, tile.shape[-1:]),
    "transformers' RoPE": transformers_rope,
    "rolled heads": lambda p, by_position: heads(p).roll(16, -1).flatten(-2) * by_position,
    "swapped pairs": lambda p: heads(p, 2).flip(-1).flatten(-2) * p,
    "small heads": lambda p: F.layer_norm(heads(p, 8), [8]).flatten(-2),
    "a scale for each head": lambda p, by_head: heads(p) * by_head,
    "statistics of heads": lambda p: (heads(p).softmax(-1), heads(p).var(-1)),
    "a head's gain backward": lambda p, tile: heads(p * tile).sum((0, 1, 2)),
    "halves with junk between": lambda p: torch.cat(
        [(heads(p)[..., :32].square() + 1).sqrt(), heads(p)[..., 32:].exp()], -1
    ),
    "a dict": lambda p: {"y": p.sigmoid(), "none": None, "list": [p * 2]},
    "add_norm": lambda p, columns, tile: epilogues.add_norm(p, columns, columns * 2, columns, tile),
    "sandwich": lambda p, columns, tile: epilogues.sandwich_norm(p, columns, tile, columns),
    "gated pair": lambda pair, columns: F.silu(pair[0] + columns) * pair[1],
    "gated pair and norm": lambda pair: F.rms_norm(F.gelu(pair[0]) * pair[1], [256], eps=1e-5),
    "alike weights": lambda triple: tuple(F.gelu(p) for p in triple),
    "unlike weights": lambda triple, columns: (F.layer_norm(triple[0], [256], columns), triple[2]),
}


def arguments_for(function, device, dtype=torch.bfloat16, width=256, rows=(BATCH, LENGTH), k=136):
    """Each tensor is made to suit its parameter's name."""
    (batch, length), generator = rows, torch.Generator().manual_seed(0)
    shapes = {
        **dict.fromkeys(("tile", "mask", "codes", "fixed"), (batch, length, width)),
        **dict.fromkeys(("columns", "column_mask"), (width,)),
        **dict.fromkeys(("rows", "row_mask"), (batch, length, 1)),
        "by_sample": (batch, 1, width),
        "by_position": (1, length, width),
        "single": (),
        "sample_scale": (batch, 1, 1),
        "head_gain": (HEAD,),
        "by_head": (width // HEAD, 1),
        "angles": (batch, length, HEAD),
    }

    def randn(*shape, scale=1.0):
        if device == "meta":
            return torch.empty(shape, device=device, dtype=dtype)
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype)

    def make(name):
        values = randn(*shapes[name])
        if name == "codes":
            return (values * 20).to(torch.int8)
        return values > 0.5 if name.endswith("mask") else values

    first, *names = inspect.signature(function).parameters
    widths = {"pair": (width, width), "triple": (width, 72, 200)}.get(first)
    weights = tuple(randn(each, k, scale=k**-0.5) for each in widths or [width])
    given = {"x": randn(batch, length, k), "weight": weights if widths else weights[0]}
    return given | {"fusion": function} | {name: make(name) for name in names}


def plainly(x, weight, fusion, **keywords):
    """This is what the call means."""
    is_tuple = isinstance(weight, tuple)
    product = tuple(F.linear(x, each) for each in weight) if is_tuple else F.linear(x, weight)
    return fusion(product, **keywords)
