"""Kernels for GPUs. What differs by vendor comes from a `Device` and an instruction's emitter."""
