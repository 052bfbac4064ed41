"""The `tensorize` command."""
