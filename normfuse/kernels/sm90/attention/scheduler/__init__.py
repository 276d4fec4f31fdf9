"""The scheduler deals sequences' tiles to the CTAs, and leaves out those that the mask hides."""
