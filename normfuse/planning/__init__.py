"""Routes and tilings are chosen here, in pure Python, from a problem and a GPU's limits."""
