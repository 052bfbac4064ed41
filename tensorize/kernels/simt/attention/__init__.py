"""Attention as one kernel with an online softmax, for any instruction whose layout is known."""
