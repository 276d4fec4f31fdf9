"""Kernel authors program against these. Importing them loads neither the DSL nor torch."""
