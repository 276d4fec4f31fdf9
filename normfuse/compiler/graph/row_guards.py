"""With dynamic shapes, a graph that was judged on few rows must not serve many, nor the reverse."""

import math

import torch
from torch.fx import GraphModule

from normfuse.compiler.graph.nodes import example, is_tensor, name
from normfuse.compiler.graph.sizes import hint
from normfuse.compiler.policy import FEWEST_ROWS
from normfuse.planning import few_rows

_GEMMS = (
    *("linear", "addmm", "matmul", "_scaled_mm"),
    *(f"aten.{op}.default" for op in ("linear", "addmm", "mm", "_scaled_mm")),
)


def guard_rows(module: GraphModule, serves_few_rows: bool = False) -> None:
    """Makes Dynamo compile once more, when a linear layer's rows first cross a threshold."""
    for body in module.modules():
        for node in body.graph.nodes if isinstance(body, GraphModule) else ():
            if name(node) not in _GEMMS or not is_tensor(node):
                continue
            has_matrix = any(is_tensor(n) and example(n).dim() == 2 for n in node.all_input_nodes)
            rows = math.prod(example(node).shape[:-1])
            if has_matrix and isinstance(rows, torch.SymInt) and hint(rows) is not None:
                bool(rows >= FEWEST_ROWS)  # Asking is what adds the guard.
                if serves_few_rows:
                    bool(rows <= few_rows.MOST_ROWS)
