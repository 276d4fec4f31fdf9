"""These modules tie normfuse to other releases: to PyTorch's, and to its own first one."""
