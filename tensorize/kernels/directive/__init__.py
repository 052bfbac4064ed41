"""Code for the tile that `tensor_core` marks in a hand-written schedule."""
