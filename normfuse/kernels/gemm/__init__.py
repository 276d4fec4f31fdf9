"""The main loops share these: the schedule, the operands, and the epilogue around a fusion."""
