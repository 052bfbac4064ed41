"""Products of two block-scaled operands, on instructions that take codes and scales."""
