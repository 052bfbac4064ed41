"""Products of quantised weights and rows that are rounded to bytes, block by block."""
