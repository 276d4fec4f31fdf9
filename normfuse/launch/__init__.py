"""Tensors become kernel arguments here. No other layer starts a kernel."""
