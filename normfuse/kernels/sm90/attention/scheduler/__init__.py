"""The scheduler deals sequences' tiles to the teams of CTAs."""
