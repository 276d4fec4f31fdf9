"""These surround the ops: `compare`, `tune`, `precompile` and the command line."""
