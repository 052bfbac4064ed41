"""Check a compiled model's answers, and time it against other engines."""
