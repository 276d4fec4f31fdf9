"""Runs a function on stand-ins, on every call, to see what it does this time.

Whatever it has captured, a number, a flag or a tensor, shows in the torch calls that it makes. So
nothing needs a guard, and no edit can be missed. The calls that were seen before form a tree, where
each one finds its result in microseconds. Only a new one is run, on fake tensors.
"""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from normfuse.compat import torch_private
from normfuse.compat.torch_private import tree_leaves, tree_map_only
from normfuse.extend.tracing.aten_graph import AtenRecorder, Bindings, name_of
from normfuse.extend.tracing.obstacles import Unfusable

_MOST_STEPS = 20_000
_PLAIN_TENSORS = Tensor, torch.nn.Parameter
_LITERALS = frozenset(
    (type(None), bool, int, float, str, type(...), torch.dtype, torch.device, torch.layout)
) | {torch.memory_format}
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool

lock = threading.RLock()
"""It guards the shared graph and the fake mode."""


class Step:
    """This is one torch call, after all those that led to it."""

    def __init__(self, bindings: Bindings, result: object = None, refusal: str = "") -> None:
        self.bindings, self.result, self.refusal = bindings, result, refusal
        self.following: dict[Hashable, Step] = {}
        self.conclusions: dict[Hashable, Any] = {}
        """Whoever records may keep here what it made of a function that ended with this step."""


class _Tree:
    def __init__(self) -> None:
        self.root, self.graph, self.size = Step(Bindings([], {})), Graph(), 0


_shared = _Tree()


class Recording(TorchFunctionMode):
    """While it is entered, torch calls that take a tensor return stand-ins and compute nothing."""

    def __init__(self, like: Tensor, whole_ops: Mapping[object, Callable[..., object]]) -> None:
        """A call to one of `whole_ops` becomes a single node, of the function that it maps to.

        That returns a list of tensors.
        """
        global _shared
        super().__init__()
        self._whole_ops, self._like = whole_ops, like
        self.is_traced = type(self._like) not in _PLAIN_TENSORS
        if _shared.size > _MOST_STEPS:
            _shared = _Tree()
        self._tree = _Tree() if self.is_traced else _shared
        self.graph, self.step = self._tree.graph, self._tree.root
        self.inputs: list[Tensor] = []
        self.whole_calls: list[Node] = []
        self._places: dict[int, int] = {}
        self._made: list[object] = []
        self._entered_autocasts: list[object] = []
        self._device_type = "cpu" if self._like.is_meta else self._like.device.type
        self._had_grad, self._first_state = torch.is_grad_enabled(), self._autograd_state()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        # A Dynamo graph has no `with` to unwind.
        while self._entered_autocasts:
            torch_private.leave_autocast(self._entered_autocasts.pop())
        if torch.is_grad_enabled() != self._had_grad:
            torch.set_grad_enabled(self._had_grad)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> object:
        return self.call(function, args, kwargs or {})

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, object]) -> Any:
        if function is Tensor.item and self._is_number(args[0]):
            return function(args[0])
        self._takes_tensor, self._unknown = False, ""
        described = self._describe(args), self._describe(kwargs) if kwargs else None
        if not self._takes_tensor:
            return self._call_for_real(function, args, kwargs)
        if self._unknown:
            raise Unfusable(f"it passes {self._unknown} to {name_of(function)}")
        if self._had_grad and self._autograd_state() != self._first_state:
            raise Unfusable("it uses no_grad or an autograd.Function")
        device = self._device_type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = None if self.is_traced else (function, described, autocast)
        step = self.step.following.get(key)
        if step is None:
            step = self.step.following[key] = self._run(function, args, kwargs)
        if step.refusal:
            raise Unfusable(step.refusal)
        self.step = step
        if function in self._whole_ops:
            self.whole_calls += self.node_of(step.result[0]).all_input_nodes  # type: ignore[index]
        return step.result

    def is_stand_in(self, value: object) -> bool:
        return id(value) in self.step.bindings.nodes

    def node_of(self, stand_in: Tensor) -> Node:
        return self.step.bindings.node_of(stand_in)

    def _is_number(self, tensor: Tensor) -> bool:
        """Dynamo passes a float that has changed between calls as such a tensor."""
        return not self.is_stand_in(tensor) and tensor.is_cpu and tensor.dtype == torch.float64

    @staticmethod
    def _autograd_state() -> tuple[bool, bool]:
        """An `autograd.Function` turns both off, and `enable_grad` in it only the first on."""
        return torch.is_grad_enabled(), torch_private.is_forward_grad_enabled()

    def _call_for_real(self, function: Any, args: Any, kwargs: Any) -> object:
        """A tensor that is made from nothing, as by `arange`, is one more input."""
        result = function(*args, **kwargs)
        name = name_of(function)
        if name == "_enter_autocast":
            self._entered_autocasts.append(result)
        elif name == "_exit_autocast":
            self._entered_autocasts.pop()
        self._made.append(result)
        return result

    def _describe(self, value: object) -> object:
        """Returns all that a torch call can tell about `value` but a tensor's data."""
        kind = type(value)
        if kind in _LITERALS:
            return kind, value
        if isinstance(value, Tensor):
            self._takes_tensor = True
            return id(value) if self.is_stand_in(value) else self._describe_input(value)
        if isinstance(value, (tuple, list)):
            return kind, *[self._describe(item) for item in value]
        if type(value) is dict:
            return kind, *[(name, self._describe(item)) for name, item in value.items()]
        if type(value) is slice:
            return kind, self._describe((value.start, value.stop, value.step))
        if not isinstance(value, (int, float, *_SYMBOLIC)):
            self._unknown = f"a {kind.__name__}"
        return kind, value

    def _describe_input(self, tensor: Tensor) -> Hashable:
        is_usual = self.is_traced or type(tensor) in _PLAIN_TENSORS
        if not is_usual or tensor.layout != torch.strided or tensor.is_nested:
            self._unknown = f"a {type(tensor).__name__} that is not a plain, dense one"
            return None
        place = self._places.setdefault(id(tensor), len(self.inputs))
        if place == len(self.inputs):
            self.inputs.append(tensor)
        return place, tensor.shape, tensor.stride(), tensor.dtype, tensor.device

    def _run(self, function: Any, args: Any, kwargs: Any) -> Step:
        bindings, made = self.step.bindings.copy(), set(map(id, tree_leaves(self._made)))
        scratch = {place for key, place in self._places.items() if key in made}

        def stand_in(tensor: Tensor) -> Tensor:
            return tensor if self.is_stand_in(tensor) else bindings.inputs[self._places[id(tensor)]]

        with lock, torch_private.on_fake_tensors(self._like if self.is_traced else None):
            self._tree.size += 1
            recorder = AtenRecorder(self.graph, bindings, scratch)
            for tensor in self.inputs[len(bindings.inputs) :]:
                recorder.add_input(tensor)
            args, kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
            try:
                if function in self._whole_ops:
                    return Step(bindings, recorder.add_whole(self._whole_ops[function], *args))
                return Step(bindings, recorder.add_call(function, args, kwargs))
            except Unfusable as refusal:
                return Step(bindings, refusal=str(refusal))
