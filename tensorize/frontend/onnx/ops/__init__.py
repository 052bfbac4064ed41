"""What each operator means: one file for each family, which lists its own in `OPERATORS`.

A converter states what it needs of its inputs' sizes and computes its result, over extents that
may be numbers or sizes. Where it replaces TVM's, it says what that one gets wrong.
"""
