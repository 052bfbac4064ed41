"""The one ordered list of passes, from a lifted model to its kernels.

`compile`, `tune` and `check` all run this list, and the manual's table is made from it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorize.compiler.attention import fuse_attention
from tensorize.compiler.code import Configs
from tensorize.compiler.flow import schedule_of
from tensorize.compiler.operands import copy_keys, copy_operands, widen_images
from tensorize.compiler.program import Program
from tensorize.compiler.requests import settle_requests
from tensorize.compiler.spread import spread_sums
from tensorize.compiler.strips import run_in_strips
from tensorize.compiler.turn import turn_tensors
from tensorize.frontend.workload import Workload
from tensorize.graph.checks import add_checks
from tensorize.graph.choices import Choices
from tensorize.graph.crop import crop
from tensorize.graph.fold import fold
from tensorize.graph.fuse import fuse_epilogues, inline_elementwise
from tensorize.graph.heads import join_heads
from tensorize.graph.ir import Control, Graph
from tensorize.graph.layout import lay_out
from tensorize.graph.lift import lift
from tensorize.graph.narrow import narrow
from tensorize.graph.policy import Policy
from tensorize.graph.quantised.parameters import name_parameters
from tensorize.graph.quantised.requantise import fold_requantisation
from tensorize.graph.quantised.scales import keep_codes
from tensorize.graph.quantised.weights import quantise_weights
from tensorize.graph.results import drop_final_copies, extend_in_place
from tensorize.graph.tables import tie_tables
from tensorize.rules.blocks import choose_blocks
from tensorize.rules.chip import Chip
from tensorize.rules.contraction import normalise
from tensorize.rules.denormals import guard_denormals
from tensorize.rules.disguises import unmask
from tensorize.rules.long_sums import split_long_sums
from tensorize.rules.matcher import choose_signs, match
from tensorize.rules.scaled.choice import choose_scales
from tensorize.rules.siblings import merge_siblings
from tensorize.rules.sparse import choose_sparse
from tensorize.rules.split import split_floats
from tensorize.rules.winograd.choice import choose_winograd
from tensorize.sizes import is_fixed
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import TensorizeError
from tensorize.targets.directives import decide_directives
from tensorize.targets.target import Target
from tensorize.tir.expressions import dtype_of, shape_of


class Pass(NamedTuple):
    """From a graph and a target to a new graph. `change` works on a copy of the old one.

    The body of a branch or a loop is a graph of its own, which takes the pass after its caller.
    """

    name: str
    summary: str
    change: Callable[[Graph, Target], None]

    def __call__(self, graph: Graph, target: Target) -> Graph:
        graph = graph.copy()
        self.change(graph, target)

        def inside(body: Graph) -> Graph:
            return self(replace(body, policy=graph.policy, choices=graph.choices), target)

        graph.nodes = [x.with_bodies(inside) if isinstance(x, Control) else x for x in graph.nodes]
        return graph


def on_graph(change: Callable[[Graph], None], summary: str) -> Pass:
    return Pass(change.__name__, summary, lambda graph, _: change(graph))


def on_chip(change: Callable[[Graph, Chip], None], summary: str) -> Pass:
    return Pass(change.__name__, summary, lambda graph, target: change(graph, target.chip))


def on_target(change: Callable[[Graph, Target], None], summary: str) -> Pass:
    return Pass(change.__name__, summary, change)


def scale_on_load(graph: Graph, chip: Chip) -> None:
    keep_codes(graph, every_operand=chip.scales_every_operand)


# These depend on neither the target nor the flags that `check` suggests.
FIND = (
    on_graph(add_checks, "Guards each index and integer divisor that is computed from data"),
    on_graph(fold, "Evaluates constants, and moves reshapes, slices, pads and casts into readers"),
    on_graph(crop, "Computes only the part of a tensor that is read"),
    on_graph(tie_tables, "Holds once a table that is both looked up and multiplied by"),
    on_graph(unmask, "Rewrites each sum of products, however it is written, with two operands"),
    on_graph(normalise, "Splits groups and phases, so that each axis is batch, m, n or k"),
    on_graph(quantise_weights, "Makes codes of constant matrices, if `--weights` asks for that"),
)
# These leave a `Decision` on each contraction.
DECIDE = (
    on_target(run_in_strips, "Runs a CPU's chain of layers strip by strip, where that was faster"),
    on_chip(choose_signs, "Gives 8-bit operands the signs that the chip multiplies fastest"),
    on_chip(match, "Chooses each contraction's instruction, or says why there is none"),
    on_chip(scale_on_load, "Leaves quantised weights narrow, for the kernel to scale"),
    on_chip(choose_blocks, "Puts a CPU's quantised products on integers, where that is allowed"),
    on_graph(choose_winograd, "Puts a CPU's convolutions in Winograd's form, where that pays"),
    on_target(fuse_attention, "Joins two products and the softmax between them"),
    on_chip(choose_scales, "Packs block-scaled operands for an instruction that takes them"),
    on_chip(split_floats, "Makes a float32 product of six narrow ones, for `--precision split`"),
    on_chip(guard_denormals, "Sums again the rows whose denormals an instruction would drop"),
    on_graph(split_long_sums, "Cuts a sum that would drift into a batch of shorter ones"),
    on_chip(choose_sparse, "Puts weights that are 2:4 sparse on a sparse instruction"),
    on_chip(decide_directives, "Chooses the instruction of each `tensor_core` directive"),
)
# These shape the kernels and their memory.
ARRANGE = (
    on_graph(inline_elementwise, "Joins chains of elementwise stages"),
    on_graph(fuse_epilogues, "Makes each chain the epilogue of the reduction before it"),
    on_graph(fold_requantisation, "Shortens the way from a sum of integers to the next codes"),
    on_graph(name_parameters, "Reads a quantised layer's scales from memory, so layers share code"),
    on_graph(join_heads, "Stores attention's heads side by side"),
    on_graph(merge_siblings, "Makes one launch of products of one tensor, such as Q, K and V"),
    on_graph(narrow, "Stores a tensor in 16 bits if all its readers round it anyway"),
    on_target(widen_images, "Gives a GPU's convolution whole runs of channels to copy"),
    on_graph(lay_out, "Puts each contraction's n innermost, and flattens every buffer"),
    on_graph(drop_final_copies, "Writes each result where the caller takes it"),
    on_graph(extend_in_place, "Writes a decoder's new keys and values straight into its cache"),
    on_target(
        turn_tensors, "Lets a CPU's product follow its tensors, or turns those that it cannot"
    ),
    on_target(copy_keys, "Converts a long attention's K and V once, on a GPU"),
    on_target(spread_sums, "Cuts a sum, or attention's keys, into parts that fill a GPU"),
    on_target(copy_operands, "Converts or aligns the operand of a GPU's large product once"),
    on_target(settle_requests, "Grants a request for `wgmma` or `tcgen05` where TMA can feed it"),
)
PASSES = FIND + DECIDE + ARRANGE


def run(passes: Sequence[Pass], graph: Graph, target: Target) -> Graph:
    for step in passes:
        graph = step(graph, target)
    return graph


def prepare(
    workload: Workload, target: Target, policy: Policy, records: Configs | None = None
) -> Program:
    if workload.not_imported:
        first, *others = (x for x in workload.not_imported if x.cause is None)
        more = f" `tensorize check` lists the {len(others)} other such nodes." if others else ""
        raise TensorizeError(first.message + more)
    choices = Choices({} if records is None else records)
    graph = replace(lift(workload), policy=policy, choices=choices)
    return program_of(workload, graph, target, PASSES)


def program_of(workload: Workload, graph: Graph, target: Target, passes: Sequence[Pass]) -> Program:
    """`passes` are those that the graph has yet to take."""
    outputs = tuple(
        TensorSpec(name, shape_of(b), workload.output_types.get(name, dtype_of(b)))
        for name, b in graph.outputs.items()
    )
    graph = run(passes, graph, target)
    inputs = tuple(replace(x, index_limit=_index_limit(x, graph)) for x in workload.inputs)
    constants = {x: y for part in graph.with_bodies for x, y in part.constants.items()}
    whole = replace(graph, constants=constants)
    interface = inputs, outputs, workload.requirements, workload.attachments
    return Program(target, whole, schedule_of(graph, target.device is not None), *interface)


def _index_limit(spec: TensorSpec, graph: Graph) -> int | None:
    checks = [x for part in graph.with_bodies for x in part.checks]
    limits = [x.limit for x in checks if x.limit and spec.name in x.inputs]
    limits = [x if is_fixed(x) else 1 for x in limits]
    return min(limits) if limits and "int" in spec.dtype else spec.index_limit
