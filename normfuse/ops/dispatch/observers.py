"""Tells whether a call may skip the dispatcher, because nothing would miss it there."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from normfuse.compat import torch_private

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def is_unobserved(tensors: Sequence[Tensor]) -> bool:
    """Tells whether nothing traces or intercepts a call with these tensors."""
    if torch_private.is_in_forward_mode():
        _refuse_tangents(tensors)
    for tensor in tensors:
        if type(tensor) not in PLAIN_TENSORS or tensor.is_meta or torch_private.is_lazy(tensor):
            return False
    return not torch_private.is_intercepted()


def _refuse_tangents(tensors: Sequence[Tensor]) -> None:
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise RuntimeError("normfuse got a forward-mode tangent; only reverse mode is allowed")
