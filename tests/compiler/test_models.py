"""Hugging Face models, unmodified, with every rewrite applied."""

import collections

import peft
import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

import normfuse
from tests.support.compiling import REWRITE_ALL, Rewriter, assert_same, results

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Layer normalisation reads and writes every activation, which is why fusing it pays."
CHAIN, BEFORE, AFTER = "linear_norm_linear", "linear_norm", "norm_linear"
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {"intermediate_size": 48, "vocab_size": 64, "num_key_value_heads": 2}


def tokens():
    return {"input_ids": torch.randint(3, 60, (2, 9))}


def logits_of(model):
    return lambda **inputs: model(**inputs).logits


def compare(model, inputs, tolerance=2e-4, **options):
    rewriter = Rewriter()
    compiled = torch.compile(model, backend=rewriter, fullgraph=True, **options)
    found, expected = (results(logits_of(m), inputs, model.parameters()) for m in (compiled, model))
    assert_same(found, expected, tolerance)
    return rewriter


def pretrained(name, kind="AutoModelForCausalLM"):
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    return model, transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize(
    ("name", "training", "ops", "unmatched"),
    [
        (SMOL, False, {CHAIN: 60, AFTER: 1}, []),
        (SMOL, True, {CHAIN: 60, AFTER: 1}, []),
        ("openai-community/gpt2", False, {CHAIN: 24, AFTER: 1}, []),
        ("openai-community/gpt2", True, {AFTER: 25}, []),
        ("google-bert/bert-base-uncased", False, {CHAIN: 24, AFTER: 2}, []),
        ("google-bert/bert-base-uncased", True, {AFTER: 25}, ["bert.embeddings.LayerNorm"]),
    ],
)
def test_pretrained(name, training, ops, unmatched):
    model, tokenizer = pretrained(name, f"AutoModelFor{'Masked' if 'bert' in name else 'Causal'}LM")
    inputs = {
        "input_ids": tokenizer([TEXT, TEXT.replace("pays", "helps")], return_tensors="pt").input_ids
    }
    rewriter = compare(model.train(training), inputs)
    assert (rewriter.ops, rewriter.unmatched) == (ops, unmatched)


def test_generation_is_rewritten_in_prefill_and_in_decode():
    model, tokenizer = pretrained(SMOL)
    options = tokenizer(TEXT, return_tensors="pt") | {"max_new_tokens": 12, "use_cache": True}
    expected = model.generate(**options, do_sample=False)
    rewriter = Rewriter(then=lambda graph, _: graph.forward)
    model.forward = torch.compile(model.forward, backend=rewriter, dynamic=True)
    assert torch.equal(model.generate(**options, do_sample=False), expected)
    assert [len(graph) for graph in rewriter.graphs] == [61, 61]
    decoded = tree_leaves(rewriter.graphs[1][0].meta["example_value"])[0]
    assert decoded.shape[1] == 1


def randomized(model):
    """Norm weights start at one, and adapters at zero, which would hide mistakes."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 or "lora_B" in name:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def decoder(family, **changes):
    config = transformers.AutoConfig.for_model(family, **DECODER, use_cache=False, **changes)
    return randomized(transformers.AutoModelForCausalLM.from_config(config)), tokens()


def t5():
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4
    )
    inputs = tokens() | {"decoder_input_ids": tokens()["input_ids"], "use_cache": False}
    return randomized(transformers.T5ForConditionalGeneration(config)), inputs


def vit():
    config = transformers.ViTConfig(**SIZES, intermediate_size=48, image_size=16, patch_size=4)
    model = transformers.ViTForImageClassification(config)
    return randomized(model), {"pixel_values": torch.randn(2, 3, 16, 16)}


def lora():
    model, inputs = decoder("llama")
    adapter = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "o_proj"], lora_dropout=0.1)
    return randomized(peft.get_peft_model(model, adapter)), inputs


TINY = {
    "qwen3": (lambda: decoder("qwen3", head_dim=8), [{CHAIN: 4, AFTER: 1, None: 4}] * 2),
    "gemma": (lambda: decoder("gemma", head_dim=8), [{CHAIN: 4, AFTER: 1}] * 2),
    "olmo2": (lambda: decoder("olmo2", eos_token_id=2), [{BEFORE: 8, AFTER: 1}] * 2),
    "t5": (t5, [{CHAIN: 9, AFTER: 2, BEFORE: 1}, {AFTER: 10, None: 2}]),
    "vit": (vit, [{CHAIN: 3, AFTER: 1, BEFORE: 1}] * 2),
    "lora": (lora, [{CHAIN: 2, AFTER: 3}] * 2),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("family", TINY)
def test_tiny_models(family, training):
    build, expected = TINY[family]
    model, inputs = build()
    norms = compare(model.train(training), inputs).norms
    assert collections.Counter(norm.op for norm in norms) == expected[training]


def test_a_model_through_inductor_with_dynamic_shapes_under_autocast():
    torch.compiler.reset()
    model, inputs = decoder("llama")
    compiled = torch.compile(model, backend="normfuse", options=REWRITE_ALL, dynamic=True)
    for given in (inputs, {"input_ids": torch.randint(64, (3, 14))}):
        with torch.autocast("cpu", torch.bfloat16), torch.profiler.profile() as profile:
            found = results(logits_of(compiled), given, model.parameters())
            expected = results(logits_of(model), given, model.parameters())
        assert_same(found, expected, 0.05)
    calls = collections.Counter(event.name for event in profile.events())
    assert (calls["normfuse::linear_norm_linear"], calls["normfuse::norm_backward"]) == (4, 5)


def test_the_report_tells_of_checkpointed_layers_that_are_not_captured():
    model, inputs = decoder("llama")
    names = [name for name, module in model.named_modules() if "RMSNorm" in type(module).__name__]
    assert [norm.name for norm in normfuse.report(model, **inputs).norms] == names

    # Dynamo gives up a whole checkpointed region if any part of it breaks the graph.
    model.train().gradient_checkpointing_enable()
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    report = normfuse.report(model, **inputs)
    assert "model.layers" in report.uncaptured and len(report.norms) <= 1


FAMILIES = "llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "gpt2", "gpt_neox", "olmo2"


def default_on_meta(family):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
        return model, torch.zeros(16, 1024, dtype=torch.long)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_report_takes_a_default_config_on_meta(family):
    model, input_ids = default_on_meta(family)
    assert model.config.use_cache
    with torch.no_grad():
        report = normfuse.report(model.eval(), input_ids)
    assert len(report.norms) >= 3 and not report.uncaptured


def test_under_peft_norms_join_the_adapted_layers_which_keep_their_names():
    model, input_ids = default_on_meta("llama")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    regions = normfuse.report(adapted, input_ids=input_ids, use_cache=False).regions
    names = {name for region in regions for name in region.name.split(", ")}
    assert {"layers.0.self_attn.o_proj", "layers.0.mlp.up_proj"} <= names
    assert any({"add", "rsqrt"} <= set(region.operations) for region in regions)
    assert {region.graph for region in regions if region.fused} == {"forward", "backward"}
