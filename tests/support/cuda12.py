"""Run as a script: compiles the scanning GEMMs as the DSL does under a CUDA 12 driver."""

import ctypes
from types import SimpleNamespace
from unittest import mock

import torch

from normfuse import CompiledKernel, GemmConfig
from normfuse.runtime import compiling, cubin
from tests.support.hazards import overwritten_operands
from tests.support.planning import norm_linear_spec


def load_dsl_for_cuda_12():
    def driver_version(pointer):
        pointer._obj.value = 12080
        return 0

    def load(name, *args, real=ctypes.CDLL, **kwargs):
        if name == "libcuda.so.1":
            return SimpleNamespace(cuDriverGetVersion=driver_version)
        return real(name, *args, **kwargs)

    with mock.patch("ctypes.CDLL", load):
        return compiling.toolchain()


if __name__ == "__main__":
    assert load_dsl_for_cuda_12().cuda.startswith("12.") and not compiling.edits_machine_code()
    for config in (GemmConfig(64, 64), GemmConfig(128, 256, 2, 1, False)):
        for norm, dtype in (("rms", torch.float16), ("layer", torch.bfloat16)):
            spec = norm_linear_spec(576, 512, config, dtype, norm=norm)
            code = cubin.extract(compiling.compile_object(spec))
            assert not overwritten_operands(CompiledKernel("", 0, code).sass()), spec
