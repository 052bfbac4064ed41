"""One matrix product, as a program and as a tuning task."""

from tensorize.compiler import passes
from tensorize.frontend.load import load_workload
from tensorize.graph.policy import Policy
from tensorize.search.extract import extract
from tensorize.targets.parse import parse_target


def program_of(target, dtype="float32", **sizes):
    workload = load_workload("mk,kn->mn", sizes=sizes or dict.fromkeys("mnk", 512), dtype=dtype)
    return passes.prepare(workload, parse_target(target), Policy())


def task_of(*arguments, **sizes):
    (task,) = extract([program_of(*arguments, **sizes)])
    return task
