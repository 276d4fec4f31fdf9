"""Few rows in a CUDA graph, over more weights than L2 holds, and a whole model's `generate`."""

import copy
from functools import partial

import torch
import torch.nn.functional as F

import normfuse
from benchmarks.case import (
    Case,
    Target,
    Trial,
    copies_beyond_l2,
    graph_times,
    inductor,
    randn,
    speedup,
    torch_norm,
    within,
)
from normfuse.launch.devices import hardware_of
from normfuse.tools.timing import wall_times

# A model's width, that of its queries, keys and values together, and that inside its MLP.
_WIDTHS = (1536, 2048, 8960), (4096, 6144, 14336)
_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 16,
    "vocab_size": 4096,
}
_NEW_TOKENS = 64


def in_a_graph(op, formula, x, width, parts=1, **options):
    """Each call has its own weight, whose `parts` lie together, so that cuBLAS needs one launch."""
    k = x.shape[1]
    nbytes = 2 * parts * width * k
    count = copies_beyond_l2(nbytes)
    weights = [randn(parts * width, k, scale=k**-0.5) for _ in range(count)]
    given = [weight.chunk(parts) if parts > 1 else weight for weight in weights]
    compiled = inductor(formula)
    contenders = {
        "normfuse": lambda call: op(x, given[call], **options),
        "unfused": lambda call: compiled(x, weights[call]),
        "cuBLAS": lambda call: F.linear(x, weights[call]),
    }
    return Trial(
        contenders,
        str(normfuse.explain(op, x, given[0], **options)),
        "unfused",
        timer=partial(graph_times, calls=count),
        derived=lambda _: {"peak bandwidth": nbytes / hardware_of(0).bytes_per_microsecond},
    )


def norm_first(rows, k, width, gated):
    gain = randn(k)

    def formula(x, weight):
        product = F.linear(torch_norm("rms", x, gain), weight)
        return F.silu(product[:, :width]) * product[:, width:] if gated else product

    options = {"norm_weight": gain, "activation": "swiglu" if gated else None}
    return in_a_graph(normfuse.norm_linear, formula, randn(rows, k), width, 1 + gated, **options)


def norm_last(rows, width):
    gain, residual = randn(width), randn(rows, width)

    def formula(x, weight):
        return torch_norm("rms", F.linear(x, weight) + residual, gain)

    options = {"norm_weight": gain, "residual": residual}
    return in_a_graph(normfuse.linear_norm, formula, randn(rows, width), width, **options)


def generating(batch):
    import transformers

    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model("llama", **_LLAMA_1B)
        model = transformers.AutoModelForCausalLM.from_config(config).bfloat16().eval()
        prompt = torch.randint(3, config.vocab_size, (batch, 16))

    def contender(backend):
        generate = partial(
            copy.deepcopy(model).generate,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=_NEW_TOKENS,
            max_new_tokens=_NEW_TOKENS,
            pad_token_id=0,
            cache_implementation="static",
            compile_config=transformers.CompileConfig(backend=backend, mode="reduce-overhead"),
        )
        return lambda _: generate(prompt)

    def per_token(contenders):
        return {name: t / _NEW_TOKENS for name, t in wall_times(contenders, calls=1).items()}

    contenders = {"normfuse": contender(normfuse.backend), "torch.compile": contender("inductor")}
    return Trial(contenders, "backend", None, timer=per_token)


def cases():
    bandwidth = Target("of the bandwidth", lambda t: t["peak bandwidth"] / t["normfuse"], None)
    free_norm = within("cuBLAS", 5), speedup("unfused", 1), bandwidth
    sizes = [(rows, *widths) for widths in _WIDTHS for rows in (1, 16, 64)]
    for rows, k, heads, _ in sizes:
        build = partial(norm_first, rows, k, heads, gated=False)
        yield Case("norm_linear", f"{rows}×{k}×{heads}", build, free_norm)
    for rows, k, _, hidden in sizes:
        build = partial(norm_first, rows, k, hidden, gated=True)
        yield Case("SwiGLU", f"{rows}×{k}×({hidden}, {hidden})", build, free_norm)
    for rows, k, *_ in sizes:
        targets = speedup("unfused", 1), speedup("cuBLAS", None), bandwidth
        yield Case("linear_norm, residual", f"{rows}×{k}×{k}", partial(norm_last, rows, k), targets)
    for batch in (1, 16):
        target = speedup("torch.compile", 1.05)
        yield Case("a token", f"Llama-1B, batch {batch}", partial(generating, batch), (target,))
