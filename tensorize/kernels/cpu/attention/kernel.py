"""The CPU kernel for attention: in tiles, or one query at a time where there are few."""

from __future__ import annotations

import numpy as np
from tvm import tirx

from tensorize.kernels.attention import Attention
from tensorize.kernels.code import PARALLEL, SERIAL
from tensorize.kernels.cpu.attention.few import FewQueries, few_queries
from tensorize.kernels.cpu.attention.plan import LEAST_THREADED_MACS, Plan
from tensorize.kernels.cpu.attention.task import Task
from tensorize.kernels.cpu.vectors import CpuWriter
from tensorize.kernels.kernel import Argument, Code
from tensorize.sizes import Extent, is_fixed
from tensorize.tir.expressions import Buffer, index


def attention_kernel(plan: Plan | FewQueries) -> Code:
    attention, writer = plan.attention, CpuWriter()
    arguments: dict[Buffer, Argument] = {x: at for at, x in enumerate(attention.parameters)}
    if isinstance(plan, FewQueries):
        arguments |= plan.write(writer)
    else:
        for are_few in writer.either(index(attention.query.extent) <= few_queries(plan.lanes)):
            if are_few and not is_fixed(attention.query.extent):
                arguments |= FewQueries(attention, plan.machine, plan.lanes, None).write(writer)
                continue
            threads = PARALLEL if writer.shares(attention.macs, LEAST_THREADED_MACS) else SERIAL
            with writer.loop(attention.batches * plan.groups, threads, "task") as task:
                Task(plan, writer, task).write()
    records = filter(None, attention.instructions)
    strongest = max(records, key=lambda record: record.unit.strength, default=None)
    return writer.code(arguments, strongest, _macs(attention))


def _macs(attention: Attention) -> Extent:
    """Without the keys that a causal mask hides."""
    queries, keys, causal = attention.query.extent, attention.key.extent, attention.causal
    if not (causal and is_fixed(queries, keys) and isinstance(causal.offset, tirx.IntImm)):
        return attention.macs
    pairs = int(np.clip(np.arange(queries) + int(causal.offset) + 1, 0, keys).sum())
    return attention.batches * pairs * (attention.depth.extent + attention.value.extent)
