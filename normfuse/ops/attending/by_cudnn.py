"""Plain or causal softmax over long, dense sequences goes to cuDNN, whose kernels are faster."""

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from normfuse.compat.torch_private import cudnn_attention, cudnn_attention_backward
from normfuse.kernels.sm90.attention.spec import CTA_WIDTH, KEY_TILE, OPEN
from normfuse.launch.attention import addressable
from normfuse.launch.attention_inputs import AttentionCall
from normfuse.launch.attention_saved import Saved
from normfuse.reference.attention import AttentionGradients

_MOST_BLOCKS = 65535  # Along a grid's second or third dimension.
_MOST_ELEMENTS = 2**31 - 1


def suits(call: AttentionCall, training: bool) -> bool:
    """Its backward adds in any order."""
    inputs, options = call
    if not call.is_softmax or any(call.block) or (training and options.deterministic):
        return False
    if any(index is not None for index in call.indices) or options.out_scale != 1:
        return False
    (batch, length, heads, size), keys = inputs.q.shape, inputs.k.shape[1]
    if size % 8 or size > CTA_WIDTH or inputs.v.shape[-1] != size or inputs.scale <= 0:
        return False
    # It puts the first query at the first key, and not the last at the last.
    is_causal = options.right == 0 and guard_or_false(length == keys)
    if options.left < OPEN or not (is_causal or options.right == OPEN):
        return False
    limits = length > KEY_TILE, keys > KEY_TILE, batch > 0, batch <= _MOST_BLOCKS
    counts = inputs.q.numel() <= _MOST_ELEMENTS, inputs.k.numel() <= _MOST_ELEMENTS
    return heads <= _MOST_BLOCKS and all(guard_or_false(each) for each in (*limits, *counts))


def forward(call: AttentionCall, saved: Saved) -> Tensor:
    choices = {"is_causal": call.is_masked, "scale": call.inputs.scale}
    out, lse = cudnn_attention(_operands(call), wants_lse=saved.lse is not None, **choices)  # type: ignore[arg-type]
    if saved.lse is not None:
        saved.lse[0].view(lse.shape).copy_(lse)
    return out.transpose(1, 2).contiguous()


def backward(call: AttentionCall, grad: Tensor, out: Tensor, saved: Saved) -> AttentionGradients:
    assert saved.lse is not None
    gradients = cudnn_attention_backward(
        grad.contiguous().transpose(1, 2),
        _operands(call),
        out.transpose(1, 2),
        saved.lse[0, ..., None],
        is_causal=call.is_masked,
        scale=call.inputs.scale,
    )
    pairs = zip("qkv", gradients, strict=True)
    return {name: gradient.transpose(1, 2).contiguous() for name, gradient in pairs}


def _operands(call: AttentionCall) -> list[Tensor]:
    """cuDNN lays out each gradient like its tensor, so none may be shared by the batch."""
    given = call.inputs.q, call.inputs.k, call.inputs.v
    return [addressable(t if t.stride(0) else t.contiguous()).transpose(1, 2) for t in given]
