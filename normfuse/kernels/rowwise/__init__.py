"""These memory-bound kernels work on whole rows, outside any GEMM."""
