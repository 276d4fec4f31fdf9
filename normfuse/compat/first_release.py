"""The first release kept its public names in other modules, and users' stored data says which."""

import re
import sys

# By longest prefix. A key digests the modules of the library objects that a user's class reaches.
_OLD_HOMES = {
    "normfuse.protocol.fusion": "normfuse.kernels.fusion",
    "normfuse.protocol": "normfuse",
    "normfuse.kernels.common": "normfuse.kernels",
    "normfuse.planning.heuristics": "normfuse.heuristics",
    "normfuse.ops.dispatch.explaining": "normfuse.ops.routes",
}
_MOVED = re.compile("|".join(rf"\b{re.escape(module)}\b" for module in _OLD_HOMES))


def with_old_module_names(text: str) -> str:
    """Spells our modules in `text` as the first release did, so that its keys still resolve."""
    return _MOVED.sub(lambda found: _OLD_HOMES[found[0]], text)


def add_old_module_name(name: str, cls: type) -> None:
    """Lets `pickle` find `cls` in the module `name`, which no longer exists."""
    sys.modules[name] = sys.modules[cls.__module__]
