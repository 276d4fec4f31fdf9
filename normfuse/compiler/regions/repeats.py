"""Linear layers that share an input each quantise it, and Inductor does not notice in inference.

Merged, the copies are one output of the GEMM before, and a gated pair has one `x` again.
"""

from torch.fx import Graph, Node

from normfuse.compiler.regions import aten
from normfuse.compiler.regions.aten import Writes
from normfuse.compiler.regions.seeds import SCALED_MM


def merge_quantizations(graph: Graph) -> None:
    gemms = graph.find_nodes(op="call_function", target=SCALED_MM)
    glue, pending = set(), [each for gemm in gemms for each in gemm.all_input_nodes]
    while pending:
        if (node := pending.pop()) not in glue and aten.is_glue(node):
            glue.add(node)
            pending += node.all_input_nodes
    writes, earlier = Writes(graph), dict[tuple[object, str], Node]()
    for node in sorted(glue):
        # The caller could tell if two of its results were one tensor.
        if any(reader.op == "output" for reader in aten.readers(node)):
            continue
        key = node.target, repr((node.args, node.kwargs))
        if key in earlier and writes.none_between(earlier[key], node):
            node.replace_all_uses_with(earlier[key])
            graph.erase_node(node)
        else:
            earlier[key] = node
