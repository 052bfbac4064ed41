"""Run artifacts on an NVIDIA GPU through the driver, with no compiler."""
