"""The first release kept its public names in other modules, and users' stored data says which."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping

# By longest prefix. A key digests the modules of the library objects that a user's class reaches.
_OLD_HOMES = {
    "normfuse.protocol.fusion": "normfuse.kernels.fusion",
    "normfuse.protocol": "normfuse",
    "normfuse.kernels.common": "normfuse.kernels",
    "normfuse.nn.attention": "normfuse.nn.fused",
    "normfuse.planning.heuristics": "normfuse.heuristics",
    "normfuse.ops.dispatch.explaining": "normfuse.ops.routes",
}
_MOVED = re.compile("|".join(rf"\b{re.escape(module)}\b" for module in _OLD_HOMES))
_ADDED_OPS = "clamp", "maximum", "minimum", "round"
_HOME_OF_OPS = "normfuse.kernels.common.activation"
_HOMES_OF_OPS_WRAPPED_ONCE = "normfuse.ops.attention", "normfuse.ops.linear_norm_linear"


def with_old_module_names(text: str) -> str:
    """Spells our modules in `text` as the first release did, so that its keys still resolve."""
    return _MOVED.sub(lambda found: _OLD_HOMES[found[0]], text)


def without_new_members(members: Mapping[str, object]) -> Mapping[str, object]:
    """A key digests all that `normfuse.fusion.ops` holds, so it leaves out what was added since."""
    return {
        name: member
        for name, member in members.items()
        if name not in _ADDED_OPS or getattr(member, "__module__", None) != _HOME_OF_OPS
    }


def wrapped_by(function: Callable[..., object]) -> object:
    """A key digests each of an op's decorators, so it leaves out those that were added since."""
    inner = getattr(function, "__wrapped__", None)
    if inner and function.__module__ in _HOMES_OF_OPS_WRAPPED_ONCE:
        return inspect.unwrap(inner)
    return inner


def add_old_module_name(name: str, cls: type) -> None:
    """Lets `pickle` find `cls` in the module `name`, which no longer exists."""
    sys.modules[name] = sys.modules[cls.__module__]
