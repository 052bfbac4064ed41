"""Hopper: warp groups multiply by `wgmma`, and hold the sums in their registers."""
