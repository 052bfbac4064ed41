"""Winograd's convolution on a CPU. `rules.winograd` chooses where it is used."""
