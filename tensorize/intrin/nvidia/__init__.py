"""NVIDIA's tensor-core instructions."""
