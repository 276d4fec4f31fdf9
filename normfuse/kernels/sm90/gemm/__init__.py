"""This is Hopper's one GEMM, which every fusion rides on. Start at `kernel.py`."""
