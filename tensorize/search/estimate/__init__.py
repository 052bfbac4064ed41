"""Rank configurations without running them."""
