"""NVIDIA GPUs: chip facts, tool discovery and building."""
