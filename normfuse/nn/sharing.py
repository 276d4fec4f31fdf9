"""Takes over the parameters of existing modules, after checking what those modules compute."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn

from normfuse.compat.torch_private import has_hooks, own_parameters
from normfuse.nn.children import has_own_forward

Layer = TypeVar("Layer", bound=nn.Module)


def shared_linear(name: str, linear: nn.Module) -> nn.Linear:
    _check_is_bare(name, linear)
    if not isinstance(linear, nn.Linear) or type(linear).forward is not nn.Linear.forward:
        raise TypeError(f"{name} is a {type(linear).__name__}; it must be a plain torch.nn.Linear")
    sizes = linear.in_features, linear.out_features
    return _with_parameters(nn.Linear(*sizes, bias=False, device="meta"), linear)


def shared_norm(name: str, norm: nn.Module, *allowed: type[Layer]) -> Layer:
    """Returns it as the first of the `allowed` classes that computes the same."""
    _check_is_bare(name, norm)
    weight, eps = getattr(norm, "weight", None), _eps_of(norm)
    shape = getattr(norm, "normalized_shape", getattr(weight, "shape", None))
    for kind in allowed if shape is not None and eps is not NotImplemented else ():
        if _computes(norm, issubclass(kind, nn.LayerNorm), tuple(shape), eps):  # type: ignore[arg-type]
            return _with_parameters(kind(shape, eps, weight is not None, device="meta"), norm)
    raise TypeError(
        f"{name} is a {type(norm).__name__}; it must compute what"
        f" {' or '.join('torch.nn.' + kind.__name__ for kind in allowed)} does"
    )


def _check_is_bare(name: str, module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"{name} is a {type(module).__name__}; it must be a torch.nn.Module")
    if has_own_forward(module) or type(module).__call__ is not nn.Module.__call__:
        raise ValueError(f"{name} has had its forward or its call replaced, which would be lost")
    other_parameters = own_parameters(module).keys() - {"weight", "bias"}
    if has_hooks(module) or list(module.children()) or other_parameters:
        raise ValueError(
            f"{name} has hooks, parametrizations or other parts, which would be lost; it may have"
            " only a weight and a bias"
        )


def _eps_of(norm: nn.Module) -> Any:
    return getattr(norm, "eps", getattr(norm, "variance_epsilon", NotImplemented))


def _computes(norm: nn.Module, centres: bool, shape: tuple[int, ...], eps: Any) -> bool:
    """Finds out by trial, on rows that are small enough for `eps` to show."""
    generator = torch.Generator().manual_seed(0)

    def random(*leading: int) -> torch.Tensor:
        return torch.rand(*leading, *shape, generator=generator, dtype=torch.float32, device="cpu")

    parameters = {name: random() + 0.5 for name, _ in norm.named_parameters()}
    x = torch.stack([random(), random() * (eps or 1) ** 0.5])
    if not centres and "bias" in parameters:
        return False
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        formula: Any = F.layer_norm if centres else F.rms_norm
        found = torch.func.functional_call(norm, parameters, (x,))
        expected = formula(x, shape, **parameters, eps=eps)
    return isinstance(found, torch.Tensor) and torch.allclose(found, expected, atol=1e-3)


def _with_parameters(layer: Layer, source: nn.Module) -> Layer:
    for name in own_parameters(layer):
        layer.register_parameter(name, own_parameters(source).get(name))
    return layer.train(source.training)
