"""The catalog of shapes and models, and the benchmark drivers."""
