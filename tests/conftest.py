import os
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

import normfuse.ops.attention_launch
import normfuse.ops.gemm_launch
import normfuse.ops.replay
import normfuse.ops.rowwise
import normfuse.ops.unfold

pytest.register_assert_rewrite("tests.harness")

from tests import harness  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail GPU tests instead of skipping"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (
        torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    ):
        stop = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
        stop("needs a Hopper GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the torch route and on the kernels."""
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def gpu_memory_returned():
    """Parallel workers share the GPU, so none may sit on what its largest test needed."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """What is launched, as proof of the route: a name, a config, and the other details."""

    def spy(module, describe):
        prepare = module._prepare

        def recording(*description):
            kernel, *rest = prepare(*description)

            def announced(*arguments):
                harness.launches.append(describe(*description))
                kernel.run(*arguments)

            return SimpleNamespace(run=announced, spec=kernel.spec, code=kernel.code), *rest

        monkeypatch.setattr(module, "_prepare", recording)

    def describe_gemm(fusion, config, *rest):
        name = type(fusion).__name__ if getattr(fusion, "norm", None) or rest[-1] else "GEMM"
        return harness.Launch(name, config, (fusion, *rest))

    def describe_attention(*choices):
        name = "attention" if choices[-1] is None else "attention_backward"
        return harness.Launch(name, normfuse.AttentionConfig(choices[4]), choices)

    harness.launches.clear()
    monkeypatch.setattr(normfuse.ops.replay, "_replays", {})
    spy(normfuse.ops.gemm_launch, describe_gemm)
    spy(normfuse.ops.rowwise, lambda name, *rest: harness.Launch(name, None, rest))
    spy(normfuse.ops.unfold, lambda *dtypes: harness.Launch("unfold", None, dtypes))
    spy(normfuse.ops.attention_launch, describe_attention)
    return harness.launches
