"""These are the pieces that the ops are made of, each forward and backward."""
