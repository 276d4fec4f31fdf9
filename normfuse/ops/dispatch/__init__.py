"""These modules carry a call from Python to an op's implementation."""
