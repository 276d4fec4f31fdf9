"""Layers with the glue that real models have, and ways to run the pass after autograd on them."""

import torch
import torch.nn.functional as F

from normfuse.compat.torch_private import before_lowering
from normfuse.compiler.policy import Policy
from normfuse.compiler.regions.absorb import absorb_regions

WIDTH, HIDDEN, HEAD = 64, 96, 32


class Absorber:
    """Inductor's graphs with every region fused, and interpreted, which saves its minutes."""

    def __init__(self):
        torch.compiler.reset()
        self.regions, self.graphs = [], []
        self._backend = before_lowering(self._visit)

    def __call__(self, graph, inputs):
        return self._backend(graph, inputs)

    def _visit(self, module, is_backward):
        which = "backward" if is_backward else "forward"
        self.regions += absorb_regions(module.graph, Policy(rewrite_all=True), which)
        self.graphs.append(module.graph)

    def fused(self, which):
        return [set(r.operations) for r in self.regions if r.fused and r.graph == which]

    @property
    def calls(self):
        target = torch.ops.normfuse.gemm_region.default
        return [node for graph in self.graphs for node in graph.nodes if node.target is target]


def llama_norm(z, gain):
    wide = z.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(z.dtype)


def gelu_mlp(x, up, up_bias, down):
    return F.linear(F.gelu(F.linear(x, up, up_bias)), down)


def gpt2_mlp(x, up, up_bias, down):
    a = torch.addmm(up_bias, x.flatten(0, 1), up.T)
    return 0.5 * a * (1 + torch.tanh(0.7978845608028654 * (a + 0.044715 * a**3))) @ down.T


def swiglu(x, up, other_up, down):
    return F.linear(F.silu(F.linear(x, up)) * F.linear(x, other_up), down)


def packed_swiglu(x, packed, down):
    gate, up = F.linear(x, packed).chunk(2, -1)
    return F.linear(F.silu(gate) * up, down)


def sliced_geglu(x, packed, packed_bias, down):
    both = F.linear(x, packed, packed_bias)
    return F.linear(both[..., :HIDDEN] * F.gelu(both[..., HIDDEN:]), down)


def layer_scale(x, square, vector, gain, shift, up):
    z = x + F.linear(x, square) * vector
    return F.linear(F.layer_norm(z, (WIDTH,), gain, shift), up), z


def drop_path(x, square, per_sample, gain, up):
    z = x + F.linear(x, square) * (per_sample[..., :1] > 0) / 0.5
    return F.linear(llama_norm(z, gain), up), z


def ada_norm(x, square, modulation, up):
    gate, scale, shift = modulation.chunk(3, -1)
    z = x + gate * F.linear(x, square)
    return F.linear(F.layer_norm(z, (WIDTH,)) * (1 + scale) + shift, up), z


def sandwich(x, square, vector, gain, up):
    z = x + llama_norm(F.linear(x, square), 1 + vector)
    return F.linear(llama_norm(z, gain), up), z


def qk_norm_rope(x, square, head_gain, angles):
    q = llama_norm(F.linear(x, square).unflatten(-1, (-1, HEAD)), head_gain).transpose(1, 2)
    first, second = q.chunk(2, -1)
    return q * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def shared_input(x, gain, up, other_up, square):
    h = llama_norm(x, gain)
    return F.linear(h, up), F.linear(h, other_up), F.linear(h, square)


def lora(x, square, lora_down, lora_up, gain, up):
    """As peft does it, with adapters in fp32."""
    base = F.linear(x, square)
    term = F.linear(F.linear(x.float(), lora_down.float()), lora_up.float())
    z = x + (base + term * 2).to(base.dtype)
    return F.linear(llama_norm(z, gain), up), z


def dropped(x, square):
    return 1 + F.dropout(F.linear(x, square), 0.25)


def two_layers(x, square, gain, up, down, vector):
    z = x + F.linear(x, square)
    z = z + F.linear(F.relu(F.linear(llama_norm(z, gain), up)).square(), down)
    return llama_norm(z, vector)


# For each layer, operations that one region must have, forward and backward.
LAYERS = {
    gelu_mlp: ({"erf"}, {"mul", "sum"}),
    gpt2_mlp: ({"tanh"}, {"mul", "sum"}),
    swiglu: ({"mul"}, {"mul"}),
    packed_swiglu: ({"mul"}, {"mul", "cat"}),
    sliced_geglu: ({"erf", "mul"}, {"mul"}),
    layer_scale: ({"var_mean"}, {"sum", "sub"}),
    drop_path: ({"mean", "div"}, {"sum"}),
    ada_norm: ({"var_mean"}, {"sum", "sub"}),
    sandwich: ({"mean"}, {"sum"}),
    qk_norm_rope: ({"mean", "cat"}, None),
    shared_input: (None, {"sum"}),
    lora: ({"mean", "add"}, {"sum"}),
    two_layers: ({"relu"}, {"sum"}),
}


def inputs_for(layer, batch=3, length=20, dtype=torch.float32, device="cpu"):
    weights = {
        **dict.fromkeys(("up", "other_up"), (HIDDEN, WIDTH)),
        "down": (WIDTH, HIDDEN),
        "square": (WIDTH, WIDTH),
        "packed": (2 * HIDDEN, WIDTH),
        "lora_down": (8, WIDTH),
        "lora_up": (WIDTH, 8),
    }
    shapes = weights | {
        **dict.fromkeys(("vector", "gain", "shift"), (WIDTH,)),
        "x": (batch, length, WIDTH),
        "up_bias": (HIDDEN,),
        "packed_bias": (2 * HIDDEN,),
        "head_gain": (HEAD,),
        "angles": (length, HEAD),
        "per_sample": (batch, 1, 2),
        "modulation": (batch, 1, 3 * WIDTH),
    }
    inputs = {}
    for name in layer.__code__.co_varnames[: layer.__code__.co_argcount]:
        scale = shapes[name][-1] ** -0.5 if name in weights else 1
        inputs[name] = (torch.randn(shapes[name]) * scale).to(device, dtype)
    return inputs
