"""A program is an epilogue as data. Nothing here imports torch or the DSL."""
