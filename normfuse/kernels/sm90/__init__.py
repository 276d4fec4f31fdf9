"""These kernels are for Hopper."""
