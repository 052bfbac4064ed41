"""The whole model as a graph of tensor expressions, and the passes over it."""
