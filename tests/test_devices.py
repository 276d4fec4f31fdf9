"""Launches go to their tensors' GPU, and fit the part of it that their stream may use."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch
import tvm_ffi
from torch.utils._pytree import tree_leaves, tree_map_only

import normfuse
from normfuse import hardware
from normfuse.ops import replay
from normfuse.tools.precompile import _RunningOps
from tests import fusions, harness
from tests.test_torch_integration import attention_call, chain_call, each_op, norm_linear_call

DLPACK_CUDA = 2
GRID_EXCHANGE = normfuse.GemmConfig(cluster_n=2)


def planned_launches(op, arguments):
    """Of a training step on an H100."""
    arguments = tree_map_only(
        torch.Tensor, lambda t: t.to("meta").requires_grad_(t.is_floating_point()), arguments
    )
    device = torch.device("cuda", hardware.IMAGINED_INDEX)
    with replay.recording(dry=True) as launches, _RunningOps(device):
        outputs = tree_leaves(op(**arguments))
        if op is not normfuse.gemm:
            torch.autograd.backward(outputs, list(map(torch.empty_like, outputs)))
    return launches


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


@pytest.mark.parametrize(
    "make_call", [wide_call, own_fusion_call, norm_linear_call, chain_call, attention_call]
)
def test_each_launch_goes_to_its_tensors_device_and_then_restores_the_current(make_call, tmp_path):
    ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi(), ctypes.RTLD_GLOBAL)
    launches = planned_launches(*make_call("cpu"))
    assert launches
    for index, (kernel, arguments) in enumerate(launches):
        code, library = tmp_path / f"{index}.o", tmp_path / f"{index}.so"
        code.write_bytes(kernel.code)
        stub = Path(__file__).with_name("stub_runtime.c")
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
        assert hardware.query(0).capacity(1) == sms
        harness.check(op, arguments, harness.AS_PLANNED, config=config)
        torch.cuda.current_stream().synchronize()
    assert hardware.query(0).capacity(1) > sms
