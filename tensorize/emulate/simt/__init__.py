"""Run GPU kernels on the host, lane by lane, with every memory access checked."""
