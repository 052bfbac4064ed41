"""Chip facts, tool discovery and building: one module per vendor."""
