"""Pairs each kind of spec with its kernel. Importing this loads the DSL and all device code."""

from normfuse.kernels.gemm import signature as gemm_signature
from normfuse.kernels.rowwise import activation_backward, finish_sums, unfold
from normfuse.kernels.rowwise.base import RowwiseKernel
from normfuse.kernels.rowwise.fold import FoldKernel
from normfuse.kernels.rowwise.norm_backward import NormBackwardKernel
from normfuse.kernels.rowwise.norm_forward import NormForwardKernel
from normfuse.kernels.rowwise.spec import (
    ActivationBackwardSpec,
    FinishSumsSpec,
    RowwiseSpec,
    UnfoldSpec,
)
from normfuse.kernels.rowwise.tensors import FoldTensors, NormBackwardTensors, NormForwardTensors
from normfuse.kernels.sm80.kernel import PortableGemm
from normfuse.kernels.sm80.spec import Sm80GemmSpec
from normfuse.kernels.sm90.attention import signature as attention_signature
from normfuse.kernels.sm90.attention.backward.kernel import AttentionBackward
from normfuse.kernels.sm90.attention.forward.kernel import Attention
from normfuse.kernels.sm90.attention.spec import AttentionSpec, BackwardSpec, SweepSpec
from normfuse.kernels.sm90.attention.sweep.kernel import AttentionSweep
from normfuse.kernels.sm90.few_rows import kernel as few_rows
from normfuse.kernels.sm90.few_rows.spec import FewRowsSpec
from normfuse.kernels.sm90.gemm.kernel import Gemm
from normfuse.kernels.sm90.gemm.spec import Sm90GemmSpec

_ROWWISE: dict[type, type[RowwiseKernel]] = {
    NormForwardTensors: NormForwardKernel,
    NormBackwardTensors: NormBackwardKernel,
    FoldTensors: FoldKernel,
}


def entry_point(spec: object) -> tuple[object, tuple[object, ...]]:
    """Returns the function to compile, and stand-ins for its arguments.

    The first argument is any one of the kernel's tensors, again. The launcher switches to its
    device, and would not find one inside a tuple.
    """
    match spec:
        case Sm90GemmSpec():
            return Gemm(spec), gemm_signature.fake_arguments(spec)
        case Sm80GemmSpec():
            return PortableGemm(spec), gemm_signature.fake_arguments(spec)
        case FewRowsSpec():
            return few_rows.FewRowsGemm(spec), few_rows.fake_arguments(spec)
        case AttentionSpec():
            return Attention(spec), attention_signature.fake_arguments(spec)
        case BackwardSpec():
            return AttentionBackward(spec), attention_signature.fake_backward_arguments(spec)
        case SweepSpec():
            return AttentionSweep(spec), attention_signature.fake_sweep_arguments(spec)
        case RowwiseSpec():
            kernel = _ROWWISE[type(spec.dtypes)](spec)
            return kernel, kernel.fake_arguments()
        case UnfoldSpec():
            return unfold.Unfold(), unfold.fake_arguments(spec)
        case ActivationBackwardSpec():
            return activation_backward.ActivationBackward(spec), activation_backward.fake_arguments(
                spec
            )
        case FinishSumsSpec():
            return finish_sums.FinishSums(spec), finish_sums.fake_arguments(spec)
    raise TypeError(f"spec is a {type(spec).__name__}, which describes no kernel")
