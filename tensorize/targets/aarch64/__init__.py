"""Arm processors."""
