"""Convolutions in Winograd's form."""
