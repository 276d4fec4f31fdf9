"""These are GDPA and FlashNormAttention on Hopper.

`scheduler` deals the work, `pipeline` moves the tiles, and `forward` and `backward` compute.
"""
