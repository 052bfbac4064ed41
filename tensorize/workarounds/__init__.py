"""Workarounds for TVM. Each has its reason, and a test that shows it is still needed."""
