"""Reads a call with named shapes, such as `linear_norm(bf16[M, 1024], bf16[512, 1024])`.

The text is parsed, never run.
"""

import ast
from collections.abc import Callable
from typing import Any

import torch

from normfuse.ops.attention import flash_norm_attention, gdpa
from normfuse.ops.linear_norm import linear_norm
from normfuse.ops.linear_norm_linear import linear_norm_linear
from normfuse.ops.norm_linear import norm_linear
from normfuse.ops.norms import layer_norm, rms_norm
from normfuse.protocol.config import AttentionConfig, GemmConfig

_LINEAR_OPS = linear_norm, norm_linear, linear_norm_linear
_OPS: dict[str, Any] = {
    op.__name__: op for op in (*_LINEAR_OPS, rms_norm, layer_norm, gdpa, flash_norm_attention)
}
_CONFIGS: dict[str, Any] = {"GemmConfig": GemmConfig, "AttentionConfig": AttentionConfig}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_DTYPES |= {"int32": torch.int32, "int64": torch.int64}


def parse(text: str, rows: int, training: bool) -> tuple[Callable[..., Any], list[Any], Any]:
    """Returns the op and its arguments, as `meta` tensors, with `rows` for each `M`."""
    try:
        call = ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        raise ValueError(f"it is not a Python call: {error.msg}") from error

    def invocation(node: ast.expr, known: dict[str, Any]) -> tuple[Any, list[Any], Any]:
        if not isinstance(node, ast.Call) or ast.unparse(node.func) not in known:
            raise ValueError(f"{ast.unparse(node)} must be a call of one of {', '.join(known)}")
        keywords = {keyword.arg: value(keyword.value) for keyword in node.keywords}
        return known[ast.unparse(node.func)], list(map(value, node.args)), keywords

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Name("M"):
                return rows
            case ast.Name(name) if name in _DTYPES:
                return _DTYPES[name]
            case ast.Subscript(ast.Name(name), sizes) if name in _DTYPES:
                empty = torch.empty(value(sizes), dtype=_DTYPES[name], device="meta")
                return empty.requires_grad_(training and empty.is_floating_point())
            case ast.Attribute(ast.Subscript() as tensor, "T"):
                return value(tensor).T
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(value, items))
            case ast.Call():
                config, args, kwargs = invocation(node, _CONFIGS)
                return config(*args, **kwargs)
        try:
            return ast.literal_eval(node)
        except ValueError as error:
            raise ValueError(
                f"{ast.unparse(node)} must be a literal, a config, or a tensor like bf16[M, 512],"
                f" whose dtype is one of {', '.join(_DTYPES)}"
            ) from error

    return invocation(call, _OPS)
