"""These are stand-ins for a GEMM's arguments.

The compiled kernel checks every call against them.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.runtime import make_fake_stream, make_fake_tensor

from normfuse.kernels.gemm.operands import Arguments, Sizes, device_operand, fake_matrix
from normfuse.kernels.gemm.product import Product
from normfuse.kernels.gemm.spec import GemmSpec


class FakeProduct(NamedTuple):
    xs: tuple[cute.Tensor, ...]
    weights: tuple[cute.Tensor, ...]
    arguments: Arguments


def fake_product(spec: Product, rows: cute.SymInt) -> FakeProduct:
    first_k, *_ = spec.ks
    xs = tuple(fake_matrix(spec.dtype, (rows, k), transposed=spec.x_transposed) for k in spec.ks)
    weights = tuple(
        fake_matrix(spec.weight_dtype, (segment.width, k), transposed=spec.weight_transposed)
        for k in spec.ks
        for segment in spec.segments
        for _ in range(spec.parts)
    )
    arguments = tuple(
        tuple(
            operand and device_operand(operand).fake(Sizes(rows, first_k, segment.width))
            for operand in segment.operands
        )
        for segment in spec.segments
    )
    return FakeProduct(xs, weights, arguments)


def fake_arguments(spec: GemmSpec) -> tuple[object, ...]:
    product, mailboxes = fake_product(spec, cute.sym_int32()), None
    if spec.exchange == "grid":
        mailboxes = make_fake_tensor(Int64, (cute.sym_int32(),), (1,), assumed_align=8)
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    on_device, *_ = product.xs
    return on_device, *product, mailboxes, Int32(0), stream
