"""This is Hopper's main GEMM, which every fusion rides on. Start at `kernel.py`."""
