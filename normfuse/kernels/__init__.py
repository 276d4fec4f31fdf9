"""This is the device code. Nothing here imports torch."""
