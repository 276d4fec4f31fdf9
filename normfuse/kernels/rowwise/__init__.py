"""Memory-bound kernels that work on whole rows, outside any GEMM."""
