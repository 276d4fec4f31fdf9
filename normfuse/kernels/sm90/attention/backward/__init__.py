"""This is the backward kernel. Start at `kernel.py`."""
