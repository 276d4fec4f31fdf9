"""Names a node as a user knows it."""

import re

from torch.fx import Node

# Dynamo's spelling of a path, and the wrappers that peft puts around a model and its layers.
_NOISE = r"^\w+\['\w+'\]|\.__dict__\['_modules'\]|\._modules|\[slice\(.*?\)\]"
_PEFT = r"^base_model\.model\.|\.base_layer$"


def label(node: Node) -> str:
    """Returns the path of the module that the node or its forward ran in, or else its name."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    paths = [path for path, _ in stack.values()]
    if not paths:
        return node.name
    path = re.sub(r"\['?(\w+)'?\]", r".\1", re.sub(_NOISE, "", paths[-1])).lstrip(".")
    return re.sub(_PEFT, "", path) or node.name
