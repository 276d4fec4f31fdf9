"""This is the attention ops' `torch` route, forward and backward."""

import torch
from torch import Tensor

from normfuse.kernels.sm90.attention.tensors import PerParameter
from normfuse.launch.attention_inputs import AttentionCall
from normfuse.reference.attention import Attention, AttentionGradients, NormedAttention
from normfuse.reference.masks import Mask
from normfuse.reference.norms import statistics_dtype
from normfuse.reference.sequences import Sequences


def forward(call: AttentionCall) -> Tensor:
    (attention, rows), inputs = _as_reference(call), call.inputs
    with torch.autocast(inputs.q.device.type, enabled=False):
        if any(call.block):
            out = NormedAttention(attention, call.block, inputs.norms(), *rows).out
        else:
            out = attention.forward(*rows)
    return inputs.k.new_empty(inputs.out_shape).copy_(out.reshape(inputs.out_shape))


def backward(call: AttentionCall, grad: Tensor, wanted: PerParameter[bool]) -> AttentionGradients:
    (attention, rows), inputs, grad = _as_reference(call), call.inputs, _wide_rows(grad)
    with torch.autocast(grad.device.type, enabled=False):
        if any(call.block):
            grads = NormedAttention(attention, call.block, inputs.norms(), *rows).backward(grad)
        else:
            grads = attention.backward(grad, *rows)
    return {
        name: tensor.new_empty(tensor.shape).copy_(grads[name].reshape(tensor.shape))
        for name, tensor in inputs.differentiated(wanted).items()
    }


def _wide_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -3).to(statistics_dtype(tensor.dtype))


def _as_reference(call: AttentionCall) -> tuple[Attention, list[Tensor]]:
    inputs, options = call
    attention = Attention(
        queries=Sequences.of(inputs.q, inputs.q_offsets),
        keys=Sequences.of(inputs.k, inputs.k_offsets),
        key_index=options.key_index,
        mask=Mask(options.left, options.right, options.num_targets) if call.is_masked else None,
        activations=inputs.head_activations,
        scale=inputs.scale,
        out_scale=options.out_scale,
    )
    return attention, [_wide_rows(tensor) for tensor in (inputs.q, inputs.k, inputs.v)]
