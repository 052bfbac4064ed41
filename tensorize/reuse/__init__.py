"""Reuse the artifact of an earlier, identical compilation. It imports no compiler."""
