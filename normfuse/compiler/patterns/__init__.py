"""These modules find norms and their neighbours before autograd, and rewrite them."""
