"""Flash attention for Hopper GPUs, in Pallas Mosaic GPU, after FlashAttention-3 (Shah et al., 2024).

A program is three warpgroups. The producer only copies blocks into shared memory. Each of the two consumers
holds 64 of the program's 128 tokens, and multiplies them with the blocks that stream past.
"""
