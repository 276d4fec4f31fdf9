"""GDPA and FlashNormAttention on Hopper."""
