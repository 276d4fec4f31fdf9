"""The built-in fusions. None of them knows the architecture that it runs on."""
