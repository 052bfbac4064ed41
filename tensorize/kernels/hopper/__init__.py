"""The contraction kernel for Hopper: TMA feeds `wgmma` through a ring of shared tiles."""
