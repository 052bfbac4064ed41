"""Tuning tasks, the cost model, the runner and the database."""
