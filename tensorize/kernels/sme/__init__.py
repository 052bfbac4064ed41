"""Kernels on Arm's Scalable Matrix Extension. They stage their operands as CPU kernels do."""
