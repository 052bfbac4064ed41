"""x86 processors."""
