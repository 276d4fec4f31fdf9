"""These are the products that a function or a program gets where no kernel of ours makes them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from normfuse.compat.torch_private import unscaled_fp8_product
from normfuse.launch.layout import as_rows
from normfuse.ops.dispatch.registration import library, without_autocast
from normfuse.ops.steps.schema_types import PackedConfig
from normfuse.reference.saturation import FP8_DTYPES

_FIRST_WITH_FP8 = 8, 9
_CUBLAS_ALIGNMENT = 16


def linear(x: Tensor, weight: Tensor, fast_accum: bool) -> Tensor:
    if x.dtype not in FP8_DTYPES:
        return F.linear(x, weight)
    with without_autocast(x.device):
        if not _suits_cublas(x, weight):
            return F.linear(x.float(), weight.float())
        product = unscaled_fp8_product(_aligned(as_rows(x)), _aligned(weight), fast_accum)
        return product.view(*x.shape[:-1], weight.shape[0])


def _suits_cublas(x: Tensor, weight: Tensor) -> bool:
    is_empty = any(type(size) is int and not size for size in (*x.shape, *weight.shape))
    if not x.is_cuda or torch.version.hip or is_empty:
        return False
    is_aligned = all(size % _CUBLAS_ALIGNMENT == 0 for size in weight.shape)
    return is_aligned and torch.cuda.get_device_capability(x.device) >= _FIRST_WITH_FP8


def _aligned(matrix: Tensor) -> Tensor:
    if matrix.storage_offset() % _CUBLAS_ALIGNMENT:
        return matrix.clone(memory_format=torch.contiguous_format)
    return matrix.contiguous()


def linears(
    x: Tensor, weights: list[Tensor], config: PackedConfig, fast_accum: bool = False
) -> list[Tensor]:
    return [linear(x, weight, fast_accum) for weight in weights]


library.define(
    "products(Tensor x, Tensor[] weights, int[]? config, bool fast_accum=False) -> Tensor[]"
)
library.impl("products", linears, "CompositeImplicitAutograd")
MARKED_LINEARS = torch.ops.normfuse.products.default
"""It marks, in Dynamo's graph, the products to which the function applies."""
