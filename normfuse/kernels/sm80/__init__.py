"""This is the GEMM for GPUs other than Hopper, with `cp.async` and `mma.sync`."""
