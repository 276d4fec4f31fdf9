"""This is every op in plain PyTorch, which is both the specification and the `torch` route."""
