"""Proves that a candidate may replace its part of a graph, and replaces it."""

import operator
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from normfuse.compat.torch_private import FakeTensor, tree_flatten_with_path, tree_leaves
from normfuse.compiler.graph import nodes
from normfuse.compiler.graph.effects import Effects, has_hook
from normfuse.compiler.graph.nodes import example, name
from normfuse.compiler.graph.sizes import Sizes
from normfuse.compiler.patterns.candidates import Candidate
from normfuse.compiler.patterns.linears import NoMatch
from normfuse.compiler.patterns.operands import Viewed, resolve
from normfuse.reference.norms import statistics_dtype

# What models do to a parameter just before they use it.
_MOVABLE = (
    "t",
    "T",
    "mT",
    "H",
    "mH",
    "transpose",
    "permute",
    "getitem",
    "add",
    "sub",
    "mul",
    "div",
    "cat",
)


class Rewrite:
    """Making one raises `NoMatch` if the candidate would change what the graph computes."""

    def __init__(self, candidate: Candidate, effects: Effects, sizes: Sizes) -> None:
        self.candidate, self._effects, self._sizes = candidate, effects, sizes
        self.mode, self._place = effects.modes[candidate.place], candidate.place
        leaves = tree_leaves(candidate.arguments)
        self._views = [leaf for leaf in leaves if isinstance(leaf, Viewed)]
        sources = [view.source for view in self._views]
        self._inputs = {*sources, *(leaf for leaf in leaves if isinstance(leaf, Node))}
        self._members = self._ancestors(candidate.results)
        # For each of the op's outputs, the nodes whose outside users it will serve.
        self._served = [[result] for result in candidate.results]
        self.arguments = dict(candidate.arguments)
        for flag, node in candidate.extras.items():
            if served := [copy for copy in self._copies(node) if self._users_to_serve(copy)]:
                self._served.append(served)
                self.arguments[flag] = True
        self._check_isolated()
        self._moved = sorted({m for node in self._inputs for m in self._to_move(node)})
        self._check_effects()
        self._outputs = self._rehearse()

    def apply(self) -> None:
        graph, last = self._place.graph, self._place
        users = {old: self._users_to_serve(old) for old in chain(*self._served)}
        for node in self._moved:
            last.append(node)
            last = node
        with graph.inserting_before(following := last.next):
            arguments = resolve(self.arguments, self._safe_to_save, self._view)
            call = graph.call_function(self.candidate.op, (), arguments)
            call.meta = self._place.meta | {"example_value": self._outputs}
            outputs, _ = tree_flatten_with_path(self._outputs)
            for (path, output), served in zip(outputs, self._served, strict=True):
                for old in served:
                    new = self._stand_in_for(old, call, path, output)
                    for user in users[old]:
                        user.replace_input_with(old, new)
        while (last := last.next) is not following:
            self._effects.modes[last] = self.mode
        for node in sorted(self._members, reverse=True):
            if not node.users:
                graph.erase_node(node)

    def _safe_to_save(self, node: Node) -> Node:
        """The op may keep for backward an input that the model did not, and so writes later."""
        trains = any(output.requires_grad for output in tree_leaves(self._outputs))
        if not trains or not self._effects.is_written(node, start=self._place):
            return node
        copy = node.graph.call_method("clone", (node,))
        copy.meta = dict(node.meta)
        return copy

    def _view(self, node: Node, method: str, sizes: Iterable[int]) -> Node:
        return node.graph.call_method(method, (node, list(map(self._sizes.build, sizes))))

    def _stand_in_for(self, old: Node, call: Node, path: Any, output: Tensor) -> Node:
        new, wanted = call, example(old)
        for key in path:
            new = call.graph.call_function(operator.getitem, (new, key.idx))
        if not nodes.same_sizes(output.shape, wanted.shape):
            new = self._view(new, "reshape", wanted.shape)
        if output.dtype != wanted.dtype:
            new = call.graph.call_method("to", (new, wanted.dtype))
        new.meta = old.meta | {"normfuse": True}
        return new

    def _ancestors(self, results: Iterable[Node]) -> set[Node]:
        """Returns the nodes between the inputs and the results."""
        found, pending = set(), list(results)
        while pending:
            node = pending.pop()
            holds_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves(example(node)))
            if holds_tensors and node not in found and node not in self._inputs:
                found.add(node)
                source = nodes.passes_on(node)
                pending += [source] if source else node.all_input_nodes
        return found

    def _copies(self, node: Node) -> Iterator[Node]:
        """Yields the node, and the members that pass its values on."""
        yield node
        for user in node.users:
            if node in self._members and user in self._members and nodes.passes_on(user) is node:
                yield from self._copies(user)

    def _users_to_serve(self, node: Node) -> list[Node]:
        users = [user for user in node.users if user not in self._members]
        if node in self._members:
            return users
        # Of an input only the residual stream, so that its gradient joins the fused backward.
        trains = example(node).requires_grad and not self._effects.is_written(node)
        return [user for user in users if trains and user > self._place and name(user) == "add"]

    def _check_isolated(self) -> None:
        """Nothing else may need a value that will be gone, or need one before it is there."""
        served = set(chain(*self._served))
        for node in sorted(self._members):
            users = self._users_to_serve(node)
            if node in served and any(user <= self._place for user in users):
                raise NoMatch(f"`{node.name}` is needed before the norm")
            is_copy = nodes.origin(node, nodes.passes_on) not in self._members
            if users and node not in served and not is_copy:
                raise NoMatch(f"`{node.name}` has other users")

    def _to_move(self, node: Node) -> set[Node]:
        """Returns what must come earlier for `node` to be ready at the call."""
        if node < self._place and node not in self._members:
            return set()
        movable = name(node) in _MOVABLE or nodes.passes_on(node) or node.op == "get_attr"
        is_part = node in self._members or node is self._place
        if is_part or not movable or self._effects.modes[node] != self.mode:
            raise NoMatch(f"`{node.name}` is not ready when the norm runs")
        if any(map(self._effects.is_written, [node, *node.all_input_nodes])):
            raise NoMatch(f"`{node.name}` is written in place")
        return {node}.union(*map(self._to_move, node.all_input_nodes))

    def _check_effects(self) -> None:
        effects, results = self._effects, self.candidate.results
        span = min(self._members), max(self._members)
        if self.mode.transforms:
            raise NoMatch("it runs under a transform of torch.func")
        for node in sorted(self._members | self._inputs):
            is_inside = node in self._members and node not in results
            if effects.is_written(node) if is_inside else effects.is_written(node, *span):
                raise NoMatch(f"`{node.name}` is written in place")
            if is_inside and has_hook(node):
                raise NoMatch(f"`{node.name}` has a hook")
            if node in self._members and effects.modes[node] != self.mode:
                raise NoMatch("autocast or another mode changes on the way")

    def _rehearse(self) -> Any:
        """Run the op on fake tensors, and hold its outputs against those that they replace."""
        inputs, olds = list(map(example, self._inputs)), list(chain(*self._served))
        if any(type(tensor) is not FakeTensor for tensor in inputs):
            raise NoMatch("an operand is a tensor subclass")
        shapes = [v.sizes_or_axes for v in self._views] + [example(old).shape for old in olds]
        if not all(map(self._sizes.can_build, chain(*shapes))):
            raise NoMatch("a size cannot be derived from the graph's inputs")
        for old in olds:
            if old in self._members and not example(old).is_contiguous():
                raise NoMatch(f"`{old.name}` is not contiguous")
        try:
            with example(self._place).fake_mode, self.mode.entered():
                outputs = self.candidate.op(**resolve(self.arguments, example))
        except (TypeError, ValueError) as error:
            raise NoMatch(str(error)) from None
        extras = (node for flag, node in self.candidate.extras.items() if flag in self.arguments)
        replaced = chain(self.candidate.results, extras)
        for node, new in zip(replaced, tree_leaves(outputs), strict=True):
            if new.dtype != example(node).dtype:
                raise NoMatch(f"`{node.name}` is {example(node).dtype}, and would be {new.dtype}")
        self._check_precision(tree_leaves(outputs)[0].dtype)
        return outputs

    def _check_precision(self, output_dtype: torch.dtype) -> None:
        """The op must not round what the model holds in a wider type."""
        operand = resolve(self.arguments.get("x") or self.arguments["q"], example)
        widest = statistics_dtype(operand.dtype)
        for node in sorted(filter(nodes.is_tensor, self._members)):
            held = output_dtype if node in self.candidate.rounded else widest
            if example(node).dtype.itemsize > held.itemsize:
                raise NoMatch(f"`{node.name}` is {example(node).dtype}, and would be {held}")
