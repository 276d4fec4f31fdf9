"""Ten times the benchmark's rows, and more rows than fit."""

import functools

import pytest
import torch

import normfuse
from examples import adaln
from normfuse.tools.timing import device_times
from tests.stress.kernels import Call
from tests.support import harness

_ROWS = 262144


def _attention(op, rows):
    lengths = [1 + (index * 389) % 1024 for index in range(rows // 512)]
    return harness.attention_inputs(op, "cuda", lengths, (len(lengths), 128))


def _at_512(make, **options):
    return lambda rows: make("cuda", rows, 512, 512, extras=["norm_weight"]) | options


def _norm(rows):
    return {"x": harness.randn(rows, 512, device="cuda"), "normalized_shape": 512}


def _chain(rows):
    return harness.chain_inputs("cuda", rows, (512, 512, 512))


CALLS = [
    Call(normfuse.linear_norm, _at_512(harness.linear_norm_inputs), (), {"NormForward"}),
    Call(normfuse.norm_linear, _at_512(harness.norm_linear_inputs), ("x",), {"NormBackward"}),
    Call(normfuse.linear_norm_linear, _chain, ("x", "weight1", "weight2"), {"NormBackward"}),
    *(
        Call(op, _norm, ("x",), {"norm_backward"})
        for op in (normfuse.rms_norm, normfuse.layer_norm)
    ),
    *(
        Call(op, functools.partial(_attention, op), ("q", "k", "v"), {"attention_backward"})
        for op in (normfuse.gdpa, normfuse.flash_norm_attention)
    ),
    Call(
        normfuse.gemm, lambda m: adaln.make_arguments("cuda", m // 1024, 1024, 512), (), {"AdaLN"}
    ),
]


@pytest.fixture
def unused_stream():
    """Free blocks belong to a stream, so a new one finds none left over from other tests."""
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


def peak_bytes(run):
    run()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.op.__name__)
def test_time_and_memory_per_row_hold(call):
    rows = 768 * 512 if "q" in call.trained else _ROWS
    usual, large = call.prepare(rows), call.prepare(10 * rows)
    # Ten calls in a row draw as much power as the large one, and so meet the same clocks.
    contenders = {
        "usual": lambda _: [None for _ in range(10) if usual()],
        "large": lambda _: large(),
    }
    times = device_times(contenders)
    time, memory = times["large"] / times["usual"], peak_bytes(large) / peak_bytes(usual) / 10
    print(f"{call.op.__name__}: per row, {time:.3f}× the time and {memory:.3f}× the memory")
    assert harness.launched() >= call.kernels
    assert 0.9 <= time <= 1.1 and 0.9 <= memory <= 1.1


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.op.__name__)
def test_running_out_of_memory_raises_and_the_next_call_works(call, unused_stream):
    run = call.prepare(_ROWS)
    expected = run()
    torch.cuda.empty_cache()
    total, failures = torch.cuda.mem_get_info()[1], 0
    try:
        # More room each time, so that a later allocation of the call is the one that fails.
        for megabytes in range(0, 4096, 64):
            room = torch.cuda.memory_reserved() + (megabytes << 20)
            torch.cuda.set_per_process_memory_fraction(room / total)
            try:
                found = run()
                break
            except torch.OutOfMemoryError:
                failures += 1
            torch.cuda.empty_cache()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert failures and harness.launched() >= call.kernels
    assert all(map(torch.equal, found, expected))
