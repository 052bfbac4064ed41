"""The x86 instructions."""
