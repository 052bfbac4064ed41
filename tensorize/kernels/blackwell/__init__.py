"""Blackwell: one thread multiplies by `tcgen05`, into tensor memory."""
