"""Each public op has one file here, which reads: arguments, checks, forward, backward."""
