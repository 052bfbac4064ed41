"""A compiled model for a C program: a header, a shared library, and the model's file."""
