"""These are GDPA and FlashNormAttention on Hopper.

`scheduler` deals the work, and `pipeline` moves the tiles. `forward` computes the output, and
`backward` all the gradients for short keys. `sweep` is the backward for any keys.
"""
