"""Kernels that are compiled in other processes."""

import logging

import pytest
import torch

import normfuse
from examples import epilogues
from normfuse.compat.torch_private import before_lowering
from normfuse.compiler.ahead import kernels_of
from normfuse.kernels.rowwise.spec import FinishSumsSpec
from normfuse.launch.devices import IMAGINED_H100
from normfuse.ops.dispatch.registration import implementations
from normfuse.runtime import cache, compiling, jit, workers
from tests.support import harness
from tests.support.calls import each_op
from tests.support.compiling import results
from tests.support.planning import planned_specs

pytestmark = pytest.mark.slow


def test_workers_build_what_this_process_would(cache_folder, monkeypatch, caplog):
    function = epilogues.make_arguments(epilogues.gelu_backward, "meta", 16384, 256, 1024)
    built_in = harness.linear_norm_inputs("meta", 16384, 256, 256, torch.bfloat16)
    specs = [
        *planned_specs(normfuse.gemm, function),
        *planned_specs(normfuse.linear_norm, built_in),
    ]
    kernels = list(map(jit.kernel, specs))
    with caplog.at_level(logging.WARNING, "normfuse"):
        workers.compile_in_background(kernels * 2)
        workers.compile_in_background(kernels)
        with monkeypatch.context() as patch:
            patch.setattr(compiling, "compile_object", pytest.fail)
            codes = [kernel.code for kernel in kernels]
    assert len(caplog.messages) == 4 and "normfuse: compiled 3 of 3" in caplog.messages
    assert len(list(cache.entries())) == 3 and codes[0] == compiling.compile_object(specs[0])


def test_a_kernel_whose_worker_fails_is_built_here(cache_folder, monkeypatch):
    monkeypatch.setattr(workers, "_WORKER", "raise SystemExit(1)")
    kernel = jit.kernel(FinishSumsSpec((("float32", 1),)))
    workers.compile_in_background([kernel])
    assert kernel.code and len(list(cache.entries())) == 1


@pytest.mark.parametrize("dynamic", [False, True])
@each_op
def test_the_kernels_of_any_op_are_found_in_its_graphs(make_call, dynamic):
    found, (op, arguments) = [], make_call("cpu")

    def visit(module, _):
        calls = [node for node in module.graph.nodes if node.target in implementations]
        found.extend(kernels_of(call, IMAGINED_H100) for call in calls)

    torch.compiler.reset()
    results(torch.compile(op, backend=before_lowering(visit), dynamic=dynamic), arguments)
    assert len(found) >= 2 and all(found)
