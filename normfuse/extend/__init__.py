"""Users' fusions and activations are checked here, and get the keys that stand for them."""
