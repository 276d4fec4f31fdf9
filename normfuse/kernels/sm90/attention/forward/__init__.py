"""This is the forward kernel. Backward recomputes with the same parts."""
