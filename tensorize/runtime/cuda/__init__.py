"""Run artifacts on an NVIDIA GPU through its driver, with no compiler."""
