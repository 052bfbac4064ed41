"""Use a sparse instruction where constant weights have at most two nonzeros in each four k."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from tvm import tirx

from tensorize.graph.evaluate import evaluate_matrix
from tensorize.graph.ir import Graph, Stage
from tensorize.graph.mapping import Roles
from tensorize.intrin.instruction import Form, Instruction
from tensorize.rules.chip import Chip
from tensorize.rules.matcher import allowed_records, with_remark
from tensorize.sizes import is_fixed
from tensorize.tir.expressions import Axis, loads_in, sizes_in, vars_in

# Weights are worth a look with this share of zeros, and a remark with this share of fours in order.
LEAST_ZEROS, NEAR_MISS = 0.4, 0.9
# From this size, dense products on `tcgen05` are faster than sparse ones on `mma`.
LARGE_MACS, LARGE_SIDE = 1 << 26, 64


def choose_sparse(graph: Graph, chip: Chip) -> None:
    records = {x.types: x for x in allowed_records(chip, graph.policy, Form.SPARSE)}
    prefers_dense = "tcgen05" in chip.features and graph.policy.instruction is None

    def chosen(stage: Stage) -> Stage:
        mapping = stage.mapping
        if not (mapping and mapping.instruction and mapping.instruction.is_plain) or stage.softmax:
            return stage
        if mapping.promotes:
            return stage
        is_large = is_fixed(stage.points) and stage.points >= LARGE_MACS
        if prefers_dense and is_large and min(mapping.roles.shape[:2]) >= LARGE_SIDE:
            return stage
        (a, b, c), roles = mapping.instruction.types, mapping.roles
        turned = stage.with_reduction(term=tirx.Mul(stage.term.b, stage.term.a))
        for form, own, types in ((stage, roles, (b, a, c)), (turned, roles.swapped(), (a, b, c))):
            if types in records and _has_zeros(form, own, graph):
                found = _in_fours(form, own, graph)
                if isinstance(found, Roles):
                    return _on(form, found, records[types])
                return with_remark(stage, "sparsity", found) if found else stage
        return stage

    if records:
        graph.rewrite(chosen)


def _has_zeros(stage: Stage, roles: Roles, graph: Graph) -> bool:
    """Whether B is a matrix of weights, with enough of them."""
    weights, reads = stage.term.b, loads_in(stage.term.b)
    array = graph.constants.get(reads[0].source) if len(reads) == 1 else None
    is_band = stage.origin and stage.origin.rewrite == "banded"
    if not isinstance(array, np.ndarray) or is_band or sizes_in(weights):
        return False
    count = roles.batches * roles.shape.n * roles.shape.k
    is_matrix = is_fixed(count) and 0 < count <= 2 * array.size
    return is_matrix and int(np.count_nonzero(array)) <= (1 - LEAST_ZEROS) * array.size


def _in_fours(stage: Stage, roles: Roles, graph: Graph) -> Roles | str:
    """With the axis of the fours last among k; or else what breaks them, if little does."""
    pixels, remark = {x.var for x in roles.m}, ""
    indices = [vars_in(at) for read in loads_in(stage.term.a) for at in read.indices]
    for axis in roles.k:
        is_tap = any(axis.var in used and used & pixels for used in indices)
        if len(roles.k) > 1 and (is_tap or axis.extent % 4):
            continue
        k: tuple[Axis, ...] = (*(x for x in roles.k if x is not axis), axis)
        kept = evaluate_matrix(stage.term.b, [roles.batch + roles.n, k], graph.constants) != 0
        counts = np.add.reduceat(kept, np.arange(0, kept.shape[1], 4), axis=1, dtype="uint8")
        if not len(broken := np.argwhere(counts > 2)):
            return replace(roles, k=k)
        if len(broken) <= (1 - NEAR_MISS) * counts.size:
            row, four = broken[0]
            remark = (
                f"Its weights are not 2:4 sparse: {len(broken)} of {counts.size} groups of four "
                f"have over two nonzeros, first in row {row} (an output) at k = {4 * four} to "
                f"{4 * four + 3}. Prune those for a sparse instruction; tensorize never prunes."
            )
    return remark


def _on(stage: Stage, roles: Roles, record: Instruction) -> Stage:
    assert stage.mapping
    mapping = replace(stage.mapping, roles=roles, instruction=record, may_skip_padding=False)
    return stage.remapped(mapping)
