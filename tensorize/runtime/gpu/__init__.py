"""What the executors of all GPUs share. Each vendor's folder supplies a `Context`."""
