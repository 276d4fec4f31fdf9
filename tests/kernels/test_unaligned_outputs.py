"""An output that TMA cannot address is read out of its swizzled slots by hand."""

from dataclasses import dataclass

import pytest
import torch

import normfuse
from tests.support.fusions import Affine


@dataclass(frozen=True)
class InChunks(Affine):
    chunk_width: int = 32


@pytest.mark.sanitize
@pytest.mark.parametrize("chunk_width", [32, 64])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32], ids=str)
def test_each_element_reaches_its_place(dtype, chunk_width, place, launches):
    x, weight = (torch.randint(-2, 3, (rows, 24), device=place).bfloat16() for rows in (150, 163))
    y = normfuse.gemm(x, weight, fusion=InChunks(chunk_width=chunk_width), y=dtype)
    assert [launch.spec.buffers.chunk_width for launch in launches] == [chunk_width]
    assert y.dtype == dtype and torch.equal(y.float(), x.float() @ weight.float().T)
