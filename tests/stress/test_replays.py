"""100,000 graph replays of each family, while another stream competes for the SMs."""

import time

import pytest
import torch

from tests.stress.kernels import CALLS
from tests.support import harness

_REPLAYS, _BATCH, _PATIENCE_SECONDS = 100_000, 500, 20


def captured(function, stream):
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph


def bits(tensors):
    return [tensor.reshape(-1).view(torch.int32) for tensor in tensors]


@pytest.mark.parametrize("name", CALLS)
def test_no_hang_and_the_same_bits(name):
    ours, rival = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(ours):
        run = CALLS[name].prepare(3000 if "attention" in name else 12000)
        expected = torch.cat(bits(run()))
        changed, replays = (torch.zeros_like(expected), torch.zeros((), device="cuda"))
    assert harness.launched() >= CALLS[name].kernels

    def checked():
        results = bits(run())
        changed.bitwise_or_(torch.cat(results).bitwise_xor_(expected))
        replays.add_(1)

    left, noise = torch.randn(2, 1024, 1024, device="cuda", dtype=torch.bfloat16)
    graph = captured(checked, ours)
    busy = captured(lambda: [(left @ noise).sin_() for _ in range(20)], rival)
    replays.zero_()
    torch.cuda.synchronize()
    backlog, rivals = [], 0

    def keep_busy():
        nonlocal rivals
        backlog[:] = [event for event in backlog if not event.query()]
        while len(backlog) < 8:
            with torch.cuda.stream(rival):
                busy.replay()
            backlog.append(rival.record_event())
            rivals += 1

    for _ in range(_REPLAYS // _BATCH):
        with torch.cuda.stream(ours):
            for index in range(_BATCH):
                if not index % 8:
                    keep_busy()
                graph.replay()
        done, deadline = ours.record_event(), time.monotonic() + _PATIENCE_SECONDS
        while not done.query():
            assert time.monotonic() < deadline, "it hangs"
            keep_busy()
    torch.cuda.synchronize()
    print(f"{name}: {_REPLAYS} replays beside {40 * rivals} rival kernels")
    assert replays.item() == _REPLAYS and not changed.any()
