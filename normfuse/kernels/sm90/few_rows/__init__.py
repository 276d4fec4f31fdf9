"""This is Hopper's GEMM for few rows, as in decoding. Start at `kernel.py`."""
