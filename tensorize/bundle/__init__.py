"""Measurement bundles: check and time kernels on a GPU machine that has no TVM and no network."""
