"""Kernels for CPUs: a tiled contraction, and vectorised loops for everything else."""
