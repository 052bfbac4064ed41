"""On a CPU, run a chain of layers strip by strip, so that its large tensors stay in the cache.

Each strip has a copy of the chain that computes what its rows of the last layer read. Where
windows overlap, so do the strips.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tvm import tirx

from tensorize.graph.crop import Part, cropped, element_of
from tensorize.graph.ir import Graph, Node, Stage
from tensorize.graph.reads import reads_of, redirected
from tensorize.sizes import is_fixed
from tensorize.targets.target import Target
from tensorize.tir.expressions import (
    Bounds,
    Buffer,
    Var,
    bytes_of,
    dtype_of,
    index,
    loads_in,
    shape_of,
    vars_in,
)

# A smaller tensor stays in the cache as it is. A strip should have about half of this.
LEAST_BYTES = 1 << 20
MOST_STRIPS, FEWEST_ROWS = 8, 4


def run_in_strips(graph: Graph, target: Target) -> None:
    if target.device:
        return
    producers, readers = {x.output: x for x in graph.stages}, graph.readers()
    changes: dict[Stage, Sequence[Stage]] = {}
    seen: set[Stage] = set()
    for last in reversed(graph.stages):
        if last in seen or not last.reduced or not _is_plain(last):
            continue
        chain = _chain(last, producers, readers, graph.results)
        largest = max(bytes_of(x.output) for x in chain)
        if largest < LEAST_BYTES or not any(x.reduced for x in chain[1:]):
            continue
        found = (_dimensions(chain, axis.var, graph) for axis in last.axes)
        if not (dimensions := next(filter(None, found), None)):
            continue
        seen.update(chain)
        rows = shape_of(last.output)[dimensions[last]]
        most = min(MOST_STRIPS, rows // FEWEST_ROWS, 2 * largest // LEAST_BYTES)
        counts = ["1", *(str(n) for n in (most, most // 2) if n > 1)]
        about = f"{dtype_of(last.term)} {graph.policy.precision} bytes={largest}"
        sources = (x.source for x in chain)
        if (count := int(graph.choices.pick("strips", about, last.all_axes, counts, sources))) > 1:
            changes |= dict.fromkeys(chain, ()) | {last: _in_strips(chain, dimensions, count)}
    graph.rewrite(lambda stage: changes.get(stage, stage))


def _is_plain(stage: Stage) -> bool:
    is_disguised = stage.origin and stage.origin.macs is not None
    are_axes = all(isinstance(at, tirx.Var | tirx.IntImm) for at in stage.indices)
    return are_axes and not is_disguised and is_fixed(stage.points)


def _chain(
    last: Stage,
    producers: Mapping[Buffer, Stage],
    readers: Mapping[Buffer, list[Node]],
    results: set[Buffer],
) -> list[Stage]:
    """It, and the stages with larger outputs that only it needs, back to one that expands.

    Readers come first.
    """
    chain = [last]
    for stage in chain:
        read = sum(bytes_of(x) for x in stage.reads if x in producers and is_fixed(bytes_of(x)))
        for tensor in () if stage.reduced and read < bytes_of(stage.output) else stage.reads:
            producer = producers.get(tensor)
            if not producer or producer in chain or tensor in results or not _is_plain(producer):
                continue
            if bytes_of(tensor) > bytes_of(last.output) and set(readers[tensor]) <= set(chain):
                chain.append(producer)
    return chain


def _dimensions(chain: Sequence[Stage], axis: Var, graph: Graph) -> dict[Stage, int]:
    """Each output's that goes with the last one's axis. No weight may move along it."""
    axes, dimensions = {chain[0].output: axis}, {}
    producers = {x.output: x for x in chain}
    for stage in chain:
        own = axes[stage.output]
        dimensions[stage] = next(d for d, at in enumerate(stage.indices) if at.same_as(own))
        for read in loads_in(stage.expressions):
            moved = [d for d, at in enumerate(read.indices) if own in vars_in(at)]
            if moved and read.source in graph.constants:
                return {}
            if producer := producers.get(read.source):
                theirs = producer.indices[moved[0]] if len(moved) == 1 else None
                if not isinstance(theirs, tirx.Var) or loads_in(read.indices):
                    return {}
                if not axes.setdefault(read.source, theirs).same_as(theirs):
                    return {}
    return dimensions


def _in_strips(chain: Sequence[Stage], dimensions: Mapping[Stage, int], count: int) -> list[Stage]:
    last, d = chain[0], dimensions[chain[0]]
    rows, stages, value = shape_of(last.output)[d], list[Stage](), last.value
    for number in reversed(range(count)):
        first, end = (rows * n // count for n in (number, number + 1))
        part = {d: Part(index(first), end - first)}
        strip = list(_strip(chain, dimensions, part))
        own = element_of(strip[-1].output, part, list(last.indices))
        value = own if end == rows else tirx.if_then_else(last.indices[d] < end, own, value)
        stages[:0] = strip
    return [*stages, replace(last, value=value, reduction=None).on_new_axes({})]


def _strip(
    chain: Sequence[Stage], dimensions: Mapping[Stage, int], part: dict[int, Part]
) -> Iterator[Stage]:
    made = [cropped(chain[0], part)]
    for stage in chain[1:]:
        d, tensor = dimensions[stage], stage.output
        reach = [
            Bounds(reader.all_axes).analyzer.const_int_bound(read.indices[d])
            for reader in made
            for read in reads_of(reader, tensor)
        ]
        # What lies outside is padding, whose reads are guarded. A strip may read nothing else.
        most = shape_of(tensor)[d] - 1
        low = min(most, max(0, min((x.min_value for x in reach), default=0)))
        high = max(low, min(most, max((x.max_value for x in reach), default=0)))
        own = cropped(stage, part := {d: Part(index(low), high - low + 1)})
        element = partial(element_of, own.output, part)
        made = [*(redirected(x, tensor, element) for x in made), own]
    return (x.on_new_axes({}) for x in reversed(made))
