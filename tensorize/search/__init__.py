"""Tuning. `tuning` starts a `worker` process, which runs a `session` or an `estimate`.

A session takes the model's tasks from `extract`, their configurations from `propose/`, and their
times from `trials/`, here or on a `farm/`. Its `logbook` keeps them in `records/`.
"""
