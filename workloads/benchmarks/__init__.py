"""Drivers of the published figures: `python -m tensorize.workloads.benchmarks.NAME`."""
