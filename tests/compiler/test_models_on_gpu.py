"""Models at their real widths, under the backend as it decides for itself."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

from benchmarks import architectures
from benchmarks.architectures import ARCHITECTURES, Architecture, Workload, hugging_face
from benchmarks.suites.models import WORKLOADS
from normfuse.launch.devices import platform_of
from tests.support.harness import launched

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
FUSED = {"Function", "NormForward", "LazyPreNorm"}
SMALL = {"num_hidden_layers": 2, "vocab_size": 4096}


def fusing_options():
    """Under `--arch`, the careful routes would leave most models to cuBLAS."""
    return None if platform_of(0).is_hopper else {"normfuse.rewrite_all": True}


def with_adapters():
    model = ARCHITECTURES["Llama-1B"].build().to(torch.bfloat16)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.02)
    return adapted


def gemma3():
    sizes = {"hidden_size": 1152, "intermediate_size": 6912, "num_attention_heads": 4}
    return hugging_face("gemma3_text", **SMALL, **sizes, num_key_value_heads=1)


def t5():
    sizes = {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 2, "vocab_size": 4096}
    config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu")
    return transformers.T5EncoderModel(config)


OTHERS = {
    "Gemma 3": Architecture(gemma3, architectures.tokens),
    "ViT": Architecture(lambda: hugging_face("vit", num_hidden_layers=2), architectures.images),
    "T5": Architecture(t5, architectures.tokens),
    "LoRA": Architecture(with_adapters, architectures.tokens),
}
CASES = [(name, mode) for mode, names in WORKLOADS.items() for name in names]
CASES += ("Gemma 3", "step"), ("ViT", "AMP step"), ("T5", "step"), ("LoRA", "step")


def in_fp32(workload):
    """It takes a few samples at a time, as several tests share the GPU's memory."""
    exact, parts = copy.copy(workload), []
    exact.model, exact.is_mixed = copy.deepcopy(workload.model).float(), False
    gradients = None
    for samples in torch.arange(len(next(iter(workload.inputs.values())))).chunk(8):
        exact.inputs = workload.samples_in_fp32(samples)
        exact.incoming = workload.incoming[samples].float() if workload.is_training else None
        out, *found = exact.run(exact.model)
        parts.append(out)
        gradients = list(map(torch.add, gradients, found)) if gradients else found
    return [torch.cat(parts), *gradients]


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_outputs_and_gradients_are_as_close_to_fp32_as_inductors(name, mode):
    torch.compiler.reset()
    workload = Workload((ARCHITECTURES | OTHERS)[name], mode)
    if workload.drops_out:
        workload.model.eval()  # Each compiler would draw its own dropout.
    for key, parameter in workload.model.named_parameters():
        if "lora_" in key:
            parameter.data = parameter.data.float()  # As peft has them.
    ours, theirs = (
        workload.run(torch.compile(workload.model, backend=backend, options=options, dynamic=False))
        for backend, options in (("normfuse", fusing_options()), ("inductor", None))
    )
    assert launched() & FUSED
    exact = in_fp32(workload)
    # A key bias's gradient is zero but for rounding, so the other results set a floor.
    floor = 1e-5 * torch.stack([each.norm() for each in exact]).median()
    for index, (found, rival, truth) in enumerate(zip(ours, theirs, exact, strict=True)):
        assert (found - truth).norm() <= 2 * (rival - truth).norm() + floor, index


def losses_of(model, batches):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True), []
    for batch in batches:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def test_two_hundred_steps_of_gpt2_with_dropout_follow_eagers_loss(launches):
    """Each token is one of two that the last allows, so the loss falls towards log 2."""
    torch.compiler.reset()
    with torch.device("cuda"):
        config = transformers.GPT2Config(n_layer=2, vocab_size=512, use_cache=False)
        model = transformers.GPT2LMHeadModel(config).train()
        batches = torch.randint(1, 3, (200, 64, 256)).cumsum(-1) % 512
    expected = losses_of(copy.deepcopy(model), batches)
    found = losses_of(torch.compile(model, backend="normfuse", options=fusing_options()), batches)
    found, expected = (each.view(10, 20).mean(1) for each in (found, expected))
    print(found, expected)
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0)
    assert found[-1] < 0.8 and expected[0] > 2
    assert sum(each.name == "Function" for each in launches) >= 200 * 4
