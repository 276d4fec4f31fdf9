"""These are the built-in fusions. None knows the architecture that it runs on."""
