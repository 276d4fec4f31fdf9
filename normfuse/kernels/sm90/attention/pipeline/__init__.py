"""The pipeline moves tiles through shared memory to the tensor cores."""
