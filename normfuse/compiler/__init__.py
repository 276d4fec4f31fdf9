"""The `torch.compile` backend finds norms in a captured graph, and rewrites them to the ops."""
