"""From files to packed rows, in NumPy on the host: sources, the token cache, batches and packing."""
