"""Arm's instructions, and SME's streaming routines."""
