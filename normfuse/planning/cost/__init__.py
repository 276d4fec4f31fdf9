"""This is a model of how long a GEMM takes, fused or not. Times are in microseconds."""
