"""What kernels share in which TMA feeds the matrix unit through a ring of shared tiles."""
