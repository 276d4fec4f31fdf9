"""The torch ops: checks, registration, autograd and launch."""
