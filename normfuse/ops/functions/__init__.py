"""This is `gemm` with a PyTorch function as its fusion."""
