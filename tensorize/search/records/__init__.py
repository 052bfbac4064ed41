"""Tuning records, their database and its export."""
