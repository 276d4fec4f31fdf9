"""The configs are re-exported here, where pickles of the first release look for them."""

from normfuse.protocol.config import AttentionConfig, GemmConfig

__all__ = ["AttentionConfig", "GemmConfig"]
