"""From a PyTorch function to an ATen graph, and from that to programs."""
