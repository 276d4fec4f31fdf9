import gc
import os
import sys
from contextlib import nullcontext

import pytest
import torch
from hypothesis import settings

from normfuse.kernels.rowwise.spec import FinishSumsSpec
from normfuse.planning import tuned
from normfuse.planning.hardware import H100
from normfuse.protocol.platform import PORTABLE
from normfuse.runtime import jit

pytest.register_assert_rewrite("tests.support.harness", "tests.support.fp8")
pytest.register_assert_rewrite("tests.support.programs.function_checks")

from tests.emulator import emulating  # noqa: E402
from tests.support import architectures, harness  # noqa: E402
from tests.support.programs import tile_machine  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
# Each process would spend many seconds probing the CPU, for vector code that no test needs.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
# Inductor pads a GEMM if that times faster, which on a shared GPU is chance. It hides the region.
os.environ.setdefault("TORCHINDUCTOR_SHAPE_PADDING", "0")


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all of torch's too."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail GPU tests instead of skipping"
    )
    parser.addoption("--emulate", action="store_true", help="run GPU tests on the emulator")
    parser.addoption("--arch", choices=PORTABLE, help="run GPU tests as on this architecture")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--arch"):
        dropped = [item for item in items if architectures.is_hopper_s_own(item.nodeid)]
        config.hook.pytest_deselected(items=dropped)
        items[:] = [item for item in items if item not in dropped]


def pytest_runtest_setup(item):
    if item.config.getoption("--emulate"):
        return
    if item.get_closest_marker("gpu") and not (
        torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    ):
        stop = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
        stop("needs a Hopper GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the torch route and on the kernels."""
    return request.param


_ON_A_GPU = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.sanitize])


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.slow, id="emulated"), _ON_A_GPU])
def place(request, monkeypatch):
    """Runs a small test on the kernels: on the emulator, and on a GPU."""
    if request.param == "cpu":
        emulating.emulate(monkeypatch, sms=6)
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
    """What is launched, as proof of the route: a name, a config, and the spec."""

    run = jit.Kernel.run

    def announced(kernel, *arguments):
        if not isinstance(kernel.spec, FinishSumsSpec):  # It follows a GEMM, and tells no route.
            harness.launches.append(harness.Launch.of(kernel.spec))
        run(kernel, *arguments)

    harness.launches.clear()
    tuned.forget_plans()  # And with them the scripts.
    monkeypatch.setattr(jit.Kernel, "run", announced)
    return harness.launches


@pytest.fixture(autouse=True)
def gpu_of_the_options(request, monkeypatch, launches):
    is_for_gpu, option = request.node.get_closest_marker("gpu"), request.config.getoption
    if is_for_gpu and option("--emulate"):
        emulating.emulate(monkeypatch, H100.capacity(1))
        emulating.put_cuda_tensors_on_the_cpu(monkeypatch)
    is_ported = is_for_gpu and option("--arch")
    with architectures.in_hopper_s_place(option("--arch")) if is_ported else nullcontext():
        yield


@pytest.fixture
def programs(request, monkeypatch, launches):
    """Lists the programs that have run: as kernels on a GPU, and tile by tile on the CPU."""
    if "device" in request.fixturenames and request.getfixturevalue("device") == "cuda":
        return lambda: [each.spec.fusion.program for each in launches if each.name == "Function"]
    interpreted = tile_machine.interpret_on_cpu(monkeypatch)
    return lambda: list(interpreted)


@pytest.fixture
def as_on_an_h100():
    """An H200's faster memory makes it split some shapes that an H100 fuses."""
    with architectures.fusing_where_an_h100_would():
        yield


@pytest.fixture
def as_with_many_rows(monkeypatch):
    """A small `linear_norm_linear` saves `x_hat` wherever a large one would."""
    module = sys.modules["normfuse.ops.linear_norm_linear"]
    monkeypatch.setattr(module, "_has_few_rows", lambda *_: False)


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """A cache that is empty, on disk and in memory."""
    monkeypatch.setenv("NORMFUSE_CACHE_DIR", str(tmp_path / "cache"))
    tuned.forget_plans()
    for kernel in jit.known_kernels():
        kernel.unload()
    yield tmp_path / "cache"
    tuned.forget_plans()
