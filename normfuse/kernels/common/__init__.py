"""This device code serves every kernel, on any architecture."""
