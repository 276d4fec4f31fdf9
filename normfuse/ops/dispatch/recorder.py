"""Watches one call, and writes down its torch calls and launches as straight-line Python.

    def script(t0, t1):
        t2 = new_empty_0(t0, c1)
        launch_2(c3, t0, (t0, t1, None, t2))
        return t2

Whatever else the call did, such as checking and planning, must follow from its signature.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function
from torch.utils.weak import WeakIdKeyDictionary

from normfuse.compat.torch_private import LAZINESS_QUERIES
from normfuse.launch.start import is_one_step
from normfuse.ops.dispatch.records import tensors_in

Result = TypeVar("Result")

# A signature settles these, given that an address is only ever tested for its alignment.
_QUERIES = {
    *(Tensor.size, Tensor.stride, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_contiguous),
    *(Tensor.data_ptr, Tensor.get_device, Tensor.is_floating_point, *LAZINESS_QUERIES),
    *(
        getattr(Tensor, name).__get__
        for name in ["shape", "ndim", "dtype", "itemsize", "layout", "device", "requires_grad"]
    ),
    *(getattr(Tensor, name).__get__ for name in ("is_cuda", "is_cpu", "is_meta", "is_nested")),
}
_CONVERSIONS = {Tensor.to, Tensor.contiguous, Tensor.float}


class Script(NamedTuple):
    run: Callable[..., Any]
    """It takes the call's tensors."""
    has_own_steps: bool
    """If not, it is all PyTorch."""


class _Unrepeatable(Exception):
    pass


class _Line(NamedTuple):
    code: str
    tensors: list[str]


def record(call: Callable[[], Result], tensors: Sequence[Tensor]) -> tuple[Result, Script | None]:
    """Makes the call, whose only inputs are `tensors`. Returns its result, and perhaps a script."""
    recorder = _Recorder(tensors)
    with recorder:
        is_seen = has_torch_function(tensors)
        result = call()
    return result, recorder.script(result) if is_seen else None


def torch_state(device_type: str) -> tuple[bool, torch.dtype | None]:
    """Returns the grad mode and the dtype of autocast, which change what a torch call does."""
    is_cast = torch.is_autocast_enabled(device_type)
    return torch.is_grad_enabled(), torch.get_autocast_dtype(device_type) if is_cast else None


class _Recorder(TorchFunctionMode):
    """It keeps no tensor alive, so the recorded call needs no more memory than any other."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        first, *_ = inputs
        self._device_type = first.device.type
        self._state = torch_state(self._device_type)
        self._names, self._numbers = WeakIdKeyDictionary(), itertools.count()
        self._constants: dict[str, object] = {}
        self._lines: list[_Line] | None = []
        self._mentioned: list[str] = []
        self._has_own_steps = False
        self._parameters = [self._target(tensor) for tensor in inputs]

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call(*args, **(kwargs or {}))
        if self._lines is not None and call not in _QUERIES:
            try:
                self._lines += self._lines_for(call, args, kwargs or {}, result)
            except _Unrepeatable:
                self._lines = None
        return result

    def _lines_for(
        self, call: Any, args: Sequence[object], kwargs: Mapping[str, object], result: object
    ) -> list[_Line]:
        if call is torch.device or (call in _CONVERSIONS and any(result is a for a in args)):
            return []
        is_own = is_one_step(call)
        # A number that torch returns may have come from the data, and steer what follows.
        if not (is_own or tensors_in([result])) or torch_state(self._device_type) != self._state:
            raise _Unrepeatable
        self._has_own_steps |= is_own
        self._mentioned = []
        given = [*map(self._value, args), *(f"{k}={self._value(v)}" for k, v in kwargs.items())]
        function = self._constant(call, getattr(call, "__name__", "call").replace(".", "_") + "_")
        return [_Line(f"{self._target(result)} = {function}({', '.join(given)})", self._mentioned)]

    def script(self, result: object) -> Script | None:
        if self._lines is None:
            return None
        self._mentioned = []
        try:
            lines = [*self._lines, _Line(f"return {self._value(result)}", self._mentioned)]
        except _Unrepeatable:
            return None
        namespace: dict[str, Any] = dict(self._constants)
        exec(_compiled(_source(self._parameters, lines)), namespace)
        return Script(namespace["script"], self._has_own_steps)

    def _value(self, value: object) -> str:
        if isinstance(value, Tensor):
            if value not in self._names:
                raise _Unrepeatable
            self._mentioned.append(name := self._names[value])
            return str(name)
        if isinstance(value, list):
            return f"[{', '.join(map(self._value, value))}]"
        if isinstance(value, tuple) and tensors_in(value):
            items = f"({', '.join(map(self._value, value))},)"
            return self._constant(type(value)) + items if hasattr(value, "_make") else items
        return "None" if value is None else self._constant(value)

    def _target(self, result: object) -> str:
        if isinstance(result, Tensor):
            name = self._names[result] = f"t{next(self._numbers)}"
            self._mentioned.append(name)
            return name
        if isinstance(result, (tuple, list)) and tensors_in(result):
            return f"({', '.join(map(self._target, result))},)"
        return "_"

    def _constant(self, value: object, prefix: str = "c") -> str:
        name = f"{prefix if prefix.isidentifier() else 'c'}{len(self._constants)}"
        self._constants[name] = value
        return name


def _source(parameters: Sequence[str], lines: Sequence[_Line]) -> str:
    """Each tensor is let go after its last use."""
    *steps, last = lines
    body, needed_later = [last.code], {*last.tensors, *parameters}
    for code, tensors in reversed(steps):
        if spent := [name for name in dict.fromkeys(tensors) if name not in needed_later]:
            body.append(f"del {', '.join(spent)}")
        body.append(code)
        needed_later.update(tensors)
    return "\n    ".join([f"def script({', '.join(parameters)}):", *reversed(body)])


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    """Sizes are among the constants, so calls that differ only in those share the code."""
    return compile(source, "<normfuse script>", "exec")
