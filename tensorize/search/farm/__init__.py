"""Measure on other machines."""
