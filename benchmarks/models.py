"""Hugging Face models with random weights, under the backend and under plain `torch.compile`.

Each has four layers and no vocabulary head, which would swamp so few. Attention is PyTorch's, with
no mask tensor, as in eager mode. When compiled, transformers makes one even for unpadded input, and
that sends BERT and ViT to an fp32 attention that takes most of their time.
"""

import copy
from functools import partial

import torch
from torch import nn

import normfuse
from benchmarks.case import Case, Target, Trial, randn, within

_LAYERS, _BATCH, _LENGTH, _IMAGES = 4, 32, 1024, 256


def _llama(width, hidden, heads, kv_heads):
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_attention_heads": heads}
    return "llama", sizes | {"num_key_value_heads": kv_heads, "use_cache": False}


MODELS = {
    "GPT-2": ("gpt2", {"use_cache": False}),
    "BERT-base": ("bert", {"max_position_embeddings": _LENGTH}),
    "ViT-small": ("vit", {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}),
    "SmolLM2-135M": _llama(576, 1536, 9, 3),
    "Llama, width 2048": _llama(2048, 8192, 32, 8),
}


def without_norms(model):
    bare = copy.deepcopy(model)
    for name, module in list(bare.named_modules()):
        if type(module).__name__.endswith("Norm"):
            bare.set_submodule(name, nn.Identity())
    return bare


def build(family, settings):
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=_LAYERS, **settings)
    model = transformers.AutoModel.from_config(
        config, dtype=torch.bfloat16, attn_implementation="unmasked"
    )
    model.pooler = None
    return model


def compare(family, settings, training):
    with torch.device("cuda"):
        model = build(family, settings).eval()
    config = model.config
    if family == "vit":
        x = randn(_IMAGES, 3, config.image_size, config.image_size)
    else:
        x = torch.randint(config.vocab_size, (_BATCH, _LENGTH), device="cuda")
    with torch.no_grad():
        first = x[:1].float() if x.is_floating_point() else x[:1]
        exact = copy.deepcopy(model).float()(first).last_hidden_state
    grad = randn(len(x), *exact.shape[1:])
    drops_out = training and any(isinstance(m, nn.Dropout) and m.p for m in model.modules())

    def contender(model, backend):
        compiled = torch.compile(model.train(training), backend=backend, dynamic=False)
        parameters = list(model.parameters())

        def run(_):
            torch.cuda.manual_seed(0)  # The same dropout, so that the results can be compared.
            with torch.set_grad_enabled(training):
                out = compiled(x).last_hidden_state
            if training:
                torch.autograd.grad(out, parameters, grad, allow_unused=True)
            return out.detach()

        return run

    contenders = {
        "normfuse": contender(model, normfuse.backend),
        "torch.compile": contender(model, "inductor"),
        "no norms": contender(without_norms(model), "inductor"),
    }
    return Trial(contenders, "backend", "torch.compile", exact=None if drops_out else exact)


def cases():
    ceiling = Target(
        "× without norms", lambda times: times["torch.compile"] / times["no norms"], None
    )
    for group in ("inference", "step"):
        for name, model in MODELS.items():
            trial = partial(compare, *model, group == "step")
            yield Case(group, name, trial, (within("torch.compile", 1), ceiling))
