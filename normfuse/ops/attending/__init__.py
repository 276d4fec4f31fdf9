"""These are the attention ops' checks, and their routes beside the fused one."""
