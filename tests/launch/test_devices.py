"""Launches go to their tensors' GPU, and fit the part of it that their stream may use."""

import ctypes
import subprocess

import pytest
import torch
import tvm_ffi
from torch.utils._pytree import tree_map_only

import normfuse
from normfuse.launch.devices import hardware_of
from tests.support import fusions, harness
from tests.support.calls import attention_call, chain_call, each_op, norm_linear_call
from tests.support.harness import ROOT
from tests.support.planning import planned_launches

DLPACK_CUDA = 2
GRID_EXCHANGE = normfuse.GemmConfig(cluster_n=2)


def on_second_gpu(tensor):
    capsule = torch.to_dlpack(
        torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    )
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int * 2).from_address(address + 8)[:] = DLPACK_CUDA, 1
    return tvm_ffi.from_dlpack(capsule)


def wide_call(device):
    arguments = harness.linear_norm_inputs(device, 5000, 128, 1024)
    return normfuse.linear_norm, arguments | {"config": GRID_EXCHANGE}


def own_fusion_call(device):
    return normfuse.gemm, fusions.centre_inputs(device)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_call", [wide_call, own_fusion_call, norm_linear_call, chain_call, attention_call]
)
def test_each_launch_goes_to_its_tensors_device_and_then_restores_the_current(make_call, tmp_path):
    ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi(), ctypes.RTLD_GLOBAL)
    op, arguments = make_call("cpu")
    launches = planned_launches(op, arguments, training=op is not normfuse.gemm)
    assert launches
    for index, (kernel, arguments) in enumerate(launches):
        code, library = tmp_path / f"{index}.o", tmp_path / f"{index}.so"
        code.write_bytes(kernel.code)
        stub = ROOT / "tests/support/stub_runtime.c"
        subprocess.check_call(
            ["gcc", "-shared", "-fPIC", "-Wl,-Bsymbolic", code, stub, "-o", library]
        )
        launcher = tvm_ffi.load_module(library)["normfuse_kernel"]
        launcher(*tree_map_only(torch.Tensor, on_second_gpu, arguments))
        runtime = ctypes.CDLL(library)
        devices = [
            ctypes.c_int.in_dll(runtime, n).value for n in ("launch_device", "current_device")
        ]
        assert devices == [1, 0], kernel.spec


@pytest.mark.parametrize("reserved", [0, 20, 100])
def test_a_cooperative_grid_leaves_the_reserved_sms_free(reserved, monkeypatch):
    monkeypatch.setenv("NORMFUSE_RESERVED_SMS", str(reserved))
    kernel, arguments = planned_launches(*wide_call("cpu"))[0]
    ctas = arguments[-1] * GRID_EXCHANGE.cluster_size
    assert kernel.spec.exchange == "grid" and 132 - reserved - 8 < ctas <= 132 - reserved


@pytest.mark.parametrize("reserved", ["-1", "many", "1.5", "132"])
def test_a_bad_number_of_reserved_sms_is_named(reserved, monkeypatch):
    monkeypatch.setenv("NORMFUSE_RESERVED_SMS", reserved)
    with pytest.raises(ValueError, match=f"NORMFUSE_RESERVED_SMS is '{reserved}'"):
        planned_launches(*wide_call("cpu"))


@pytest.mark.gpu
@each_op
@pytest.mark.parametrize("reserved", [24, 131])
def test_every_op_runs_beside_reserved_sms(make_call, reserved, monkeypatch):
    monkeypatch.setenv("NORMFUSE_RESERVED_SMS", str(reserved))
    op, arguments = make_call("cuda", 3000)
    harness.check(op, arguments, harness.AS_PLANNED)


def attention_in_clusters_call(device):
    op = normfuse.flash_norm_attention
    return op, harness.attention_inputs(op, device, (40, 300), (40, 128), 8, 128)


@pytest.mark.gpu
@pytest.mark.parametrize("sms", [16, 64])
@pytest.mark.parametrize("make_call", [wide_call, chain_call, attention_in_clusters_call])
def test_a_green_context_s_stream(make_call, sms):
    op, arguments = make_call("cuda")
    config = arguments.pop("config", None)
    torch.cuda.synchronize()
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=sms, device_id=0)
    with torch.cuda.stream(context.Stream()):
        assert hardware_of(0).capacity(1) == sms
        harness.check(op, arguments, harness.AS_PLANNED, config=config)
        torch.cuda.current_stream().synchronize()
    assert hardware_of(0).capacity(1) > sms
