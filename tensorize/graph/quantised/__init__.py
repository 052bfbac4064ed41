"""Quantised tensors, and the passes over them."""
