"""Tools over TVM's expressions, in which instructions, graphs and kernels are all written."""
