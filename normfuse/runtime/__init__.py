"""A spec becomes a loaded kernel here, by way of the compiler or of the cache."""
