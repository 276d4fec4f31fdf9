"""Device code. Nothing here imports torch."""
