"""The ordered passes, and the artifact that is built from their result."""
