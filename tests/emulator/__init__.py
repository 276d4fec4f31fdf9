"""Runs the kernels' PTX on the CPU. It finds wrong indices, stalls and missing waits."""
