"""Recognise attention by its arithmetic."""
