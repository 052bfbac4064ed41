"""Filters as products with a banded matrix."""
