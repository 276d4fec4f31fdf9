"""`Activation` is re-exported here, where the first release defined it."""

from normfuse.protocol.activation import Activation

__all__ = ["Activation"]
