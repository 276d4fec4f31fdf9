"""The models that are measured: a few layers of each, with random weights and no output head.

They have Hugging Face's default settings, but for `use_cache=False` and a smaller vocabulary.
"""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

_SEQUENCES, _LENGTH, _IMAGES, _VOCABULARY = 16, 1024, 64, 4096


class Architecture(NamedTuple):
    build: Callable[[], nn.Module]
    make_inputs: Callable[[nn.Module], dict[str, torch.Tensor]]
    """They are made on the default device."""


class Workload:
    """A model and a batch, for a `"step"` in bf16, an `"AMP step"` in fp32, or `"inference"`."""

    def __init__(self, architecture, mode, device="cuda"):
        self.device, self.is_training, self.is_mixed = device, mode != "inference", "AMP" in mode
        with torch.device(device):
            model = architecture.build().to(torch.float32 if self.is_mixed else torch.bfloat16)
            self.model, self.inputs = model.train(self.is_training), architecture.make_inputs(model)
        self.incoming = None

    @property
    def drops_out(self):
        return any(isinstance(m, nn.Dropout) and m.training and m.p for m in self.model.modules())

    def forward(self, model):
        autocast = torch.autocast(self.device, torch.bfloat16) if self.is_mixed else nullcontext()
        with torch.set_grad_enabled(self.is_training), autocast:
            return hidden_states(model(**self.inputs))

    def run(self, model):
        """Returns the output, and after it the gradients, of the model or a compiled form of it."""
        out = self.forward(model)
        if not self.is_training:
            return [out]
        if self.incoming is None:
            self.incoming = torch.randn_like(out)
        parameters = [each for each in model.parameters() if each.requires_grad]
        gradients = torch.autograd.grad(out, parameters, self.incoming, allow_unused=True)
        return [out.detach(), *(each for each in gradients if each is not None)]

    def samples_in_fp32(self, samples):
        chosen = {name: tensor[samples] for name, tensor in self.inputs.items()}
        return {name: t.float() if t.is_floating_point() else t for name, t in chosen.items()}

    def first_sample_in_fp32(self):
        with torch.no_grad():
            exact = copy.deepcopy(self.model).float()
            return hidden_states(exact(**self.samples_in_fp32(slice(1))))


def hidden_states(result):
    return getattr(result, "last_hidden_state", result)


def hugging_face(family, **settings):
    import transformers

    config = transformers.AutoConfig.for_model(family, **{"num_hidden_layers": 3} | settings)
    config.use_cache = False
    model = transformers.AutoModel.from_config(config)
    model.pooler = None
    return model


def _decoder(family, width, hidden, heads, key_heads, **settings):
    sizes = {"hidden_size": width, "intermediate_size": hidden, "vocab_size": _VOCABULARY}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return Architecture(lambda: hugging_face(family, **sizes, **settings), tokens)


def tokens(model):
    return {"input_ids": torch.randint(3, _VOCABULARY, (_SEQUENCES, _LENGTH))}


def images(model):
    size = model.config.image_size
    return {"pixel_values": torch.randn(_IMAGES, 3, size, size, dtype=model.dtype)}


class DiTBlock(nn.Module):
    """A block of Peebles and Xie's diffusion transformer, with adaLN-Zero's six modulations."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x, condition):
        def modulated(z, shift, scale):
            return F.layer_norm(z, z.shape[-1:], eps=1e-6) * (1 + scale) + shift

        modulations = self.modulation(F.silu(condition))[:, None].chunk(6, -1)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulations
        qkv = self.qkv(modulated(x, shift, scale)).unflatten(-1, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        x = x + gate * self.out(attended.transpose(1, 2).flatten(2))
        hidden = F.gelu(self.up(modulated(x, mlp_shift, mlp_scale)), approximate="tanh")
        return x + mlp_gate * self.down(hidden)


class DiT(nn.Module):
    def __init__(self, width=1152, heads=18, layers=3):
        super().__init__()
        self.blocks = nn.ModuleList(DiTBlock(width, heads) for _ in range(layers))

    def forward(self, x, condition):
        for block in self.blocks:
            x = block(x, condition)
        return x


def _patches(model):
    like = model.blocks[0].out.weight
    x = torch.randn(_SEQUENCES, _LENGTH, len(like), dtype=like.dtype)
    return {"x": x, "condition": torch.randn_like(x[:, 0])}


ARCHITECTURES = {
    "Llama-1B": _decoder("llama", 2048, 8192, 32, 8),
    "Llama-8B": _decoder("llama", 4096, 14336, 32, 8, num_hidden_layers=2),
    "Qwen3-0.6B": _decoder("qwen3", 1024, 3072, 16, 8, head_dim=128),
    "GPT-2": Architecture(lambda: hugging_face("gpt2"), tokens),
    "DINOv2-base": Architecture(lambda: hugging_face("dinov2"), images),
    "DiT": Architecture(DiT, _patches),
}
