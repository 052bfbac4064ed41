"""Choose which configurations to try."""
