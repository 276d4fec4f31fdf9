"""Compiles with every rewrite switched on, and holds the result against the unmodified model."""

import collections

import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.utils._pytree import tree_leaves, tree_map_only

import normfuse
from normfuse.compiler.fuse import fuse_norms
from normfuse.compiler.policy import Policy

REWRITE_ALL = {"normfuse.rewrite_all": True}
OPS = {getattr(normfuse, name) for name in normfuse.__all__}


class Rewriter:
    """The backend's rewrites and autograd, without the minutes that Inductor would add."""

    def __init__(self, then=aot_eager):
        torch.compiler.reset()
        self.graphs, self.norms, self._then = [], [], then

    def __call__(self, graph, inputs):
        norms = fuse_norms(graph, Policy(rewrite_all=True))
        compiled = self._then(graph, inputs)  # This may make Dynamo start over.
        self.norms += norms
        bodies = (module.graph for module in graph.modules() if hasattr(module, "graph"))
        self.graphs.append([node for body in bodies for node in body.nodes if node.target in OPS])
        return compiled

    @property
    def calls(self):
        return [call for graph in self.graphs for call in graph]

    @property
    def ops(self):
        return collections.Counter(call.target.__name__ for call in self.calls)

    @property
    def unmatched(self):
        return [norm.name for norm in self.norms if not norm.op]


def results(function, inputs, parameters=(), frozen=()):
    """The outputs, then the gradients of a fixed loss. Any dropout draws the same masks."""
    inputs = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), inputs)
    trainable = [value for name, value in inputs.items() if name not in frozen]
    floats = (t for t in tree_leaves(trainable) if torch.is_tensor(t) and t.is_floating_point())
    leaves = [t.requires_grad_() for t in floats] + [p for p in parameters if p.requires_grad]
    torch.manual_seed(1)
    outputs = tree_leaves(function(**inputs))
    trained = [output for output in outputs if output.requires_grad]
    if not trained:
        return outputs
    torch.manual_seed(2)
    incoming = [torch.randn(t.shape).to(t) for t in trained]
    return [*outputs, *torch.autograd.grad(trained, leaves, incoming, materialize_grads=True)]


def assert_same(actual, expected, tolerance):
    """A key bias's gradient is zero but for rounding, so the other results set a floor."""
    floor = torch.stack([t.detach().double().norm() for t in expected]).median()
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), index
        assert ours.requires_grad == theirs.requires_grad, index
        error, size = ((t.detach().double().norm()) for t in (ours - theirs, theirs))
        assert error <= tolerance * (size + 0.1 * floor), f"result {index}: {error / size:.1e}"
