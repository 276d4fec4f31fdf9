import os

import pytest
import torch
from hypothesis import settings

import normfuse.ops.gemm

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
def launches(monkeypatch):
    """The fusion and config of each GEMM that is launched, as proof of the route."""
    from tests import harness

    prepare = normfuse.ops.gemm._prepare

    def recording(fusion, config, *rest):
        harness.launches.append((fusion, config, rest))
        return prepare(fusion, config, *rest)

    harness.launches.clear()
    monkeypatch.setattr(normfuse.ops.gemm, "_prepare", recording)
    return harness.launches
