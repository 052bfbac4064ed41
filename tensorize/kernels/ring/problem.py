"""A contraction as a ring's main loop sees it: two feeds, and the instructions that may be used."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tvm import tirx
from tvm.ir import TensorLoad

from tensorize.graph.mapping import Roles
from tensorize.intrin.instruction import Instruction
from tensorize.kernels.kernel import Kernel
from tensorize.kernels.ring.feeds import Access, Feed, UnfedError, box_feed, split_k
from tensorize.kernels.ring.im2col import image_feed
from tensorize.kernels.simt.contraction import Contraction, Matrix
from tensorize.kernels.simt.device import Device
from tensorize.kernels.simt.results import Destination
from tensorize.kernels.simt.runs import item_bytes
from tensorize.kernels.sized import symbols_of
from tensorize.tir.expressions import (
    Axis,
    Bounds,
    Expr,
    call_name,
    children,
    extent_of,
    load,
    loads_in,
    ravel,
    substitute,
    vars_in,
)
from tensorize.tir.indices import divisors_of, fused
from tensorize.tir.storage import stored

# The k of one instruction, in bytes.
STEP_BYTES = 32
FUNCTION_OPERATIONS = 24
NAMES = {"a": "The operand along m", "b": "The operand along n"}


class FedContraction:
    """Raises `UnfedError`, with a whole sentence, if TMA cannot feed it.

    `ordinary` is the `mma.sync` of the same types, for which constants are packed alike.
    """

    def __init__(
        self, kernel: Kernel, device: Device, ordinary: Instruction, records: Sequence[Instruction]
    ) -> None:
        assert kernel.mapping is not None
        if symbols_of(kernel):
            raise UnfedError("Its sizes vary, and a tensor map is made for one size.")
        if kernel.quantised:
            raise UnfedError("Its weights are scaled as they are loaded.")
        if kernel.mapping.promotes and records[0].family == "tcgen05":
            raise UnfedError("Sums in tensor memory are not rounded as --precision split needs.")
        if not kernel.mapping.roles.macs:
            raise UnfedError("It is empty.")
        self.records = {record.shape.n: record for record in records}
        self.family, self.item_bytes = records[0].family, ordinary.a.staged_bytes
        mapping = replace(kernel.mapping, instruction=ordinary)
        self.contraction = Contraction(replace(kernel, mapping=mapping), device)
        if ordinary.further:
            (batch, m, k), (_, n, along_b) = self.contraction.a.axes, self.contraction.b.axes
            b = substitute(self.contraction.b.value, {along_b.var: k.var})
            self.roles, self._term = (
                Roles((batch,), (m,), (n,), (k,)),
                tirx.Mul(self.contraction.a.value, b),
            )
        else:
            self.roles, self._term = _without_divisions(mapping.roles, kernel.stages[0].term)
        roles = self.roles
        self.device, rows = device, {"a": roles.m, "b": roles.n}
        name = "a"
        try:
            accesses, feeds = {}, {}
            for name in rows:
                value = self._value(name, rows[name])
                accesses[name] = Access.of(value, roles.batch + rows[name] + roles.k)
            # Tiles step through the inner part of k for each point of the outer.
            self.outer_k, self.inner_k = split_k(list(accesses.values()), roles.k)
            for name in rows:
                feeds[name] = self._feed(accesses[name], rows[name])
            self.a, self.b = feeds["a"], feeds["b"]
            if why := self._why_in_registers(self.b):
                raise UnfedError(f"{why}, and {self.family} takes it only as it lies in memory")
            if not any(self.b.can_cut(n) for n in self.records):
                raise UnfedError(f"has its rows in runs of {self.b.period}, which no tile divides")
            name = "a"
            if not self.a.can_cut(records[0].shape.m):
                raise UnfedError(f"has its rows in runs of {self.a.period}, which no tile divides")
        except UnfedError as error:
            raise UnfedError(f"{NAMES[name]} {error}.") from None
        self.a_in_registers = bool(self._why_in_registers(self.a))
        self.result_bytes = item_bytes(self.contraction.destination.element)
        self.result_operations = _operations(self.contraction.destination.value)
        self.result = _result_feed(self.contraction.destination)

    def _value(self, name: str, rows: Sequence[Axis]) -> Expr:
        matrix: Matrix = getattr(self.contraction, name)
        if self.contraction.words:
            return getattr(self._term, name)
        if matrix.packer is None:
            return stored(getattr(self._term, name), matrix.operand.staged_dtype)
        place = [fused(axes) for axes in (self.roles.batch, rows, self.roles.k)]
        return load(matrix.value.source, [ravel(place, matrix.packer.shape)])

    def _feed(self, access: Access, rows: Sequence[Axis]) -> Feed:
        arguments = access, self.roles.batch, rows, (self.outer_k, self.inner_k)
        try:
            feed = box_feed(*arguments)
        except UnfedError:
            is_an_image = access.conditions or self.outer_k or len(access.merged(rows)) > 1
            if not is_an_image:
                raise
            return image_feed(*arguments)
        if feed.period and not feed.across:  # im2col goes on past the end of a run of rows
            with suppress(UnfedError):
                return image_feed(*arguments)
        return feed

    def _why_in_registers(self, feed: Feed) -> str:
        if not feed.access.value.same_as(feed.access.read):
            return "must be converted"
        return "lies across k, but is not of 16 bits" * (feed.across and self.item_bytes != 2)

    @property
    def step(self) -> int:
        """The k of one instruction."""
        return STEP_BYTES // self.item_bytes

    @property
    def depth(self) -> int:
        return extent_of(self.inner_k)


def _result_feed(to: Destination) -> Feed | None:
    """If TMA should store it. Lanes that read a whole tensor as well do better in wide runs."""
    batch, m, n = to.axes
    reads_all = any({m.var, n.var} <= vars_in(x) for x in loads_in(to.value))
    if reads_all or item_bytes(to.element) != 2 or to.along != "n" or to.run(2).width < 2:
        return None
    try:
        return box_feed(Access.of(to.element, to.axes), [batch], [m], ((), [n]))
    except UnfedError:
        return None


def _operations(value: Expr) -> int:
    """Roughly, the instructions that compute it."""
    if isinstance(value, TensorLoad):
        return 1
    is_function = call_name(value) not in (None, "reinterpret", "if_then_else")
    parts = children(value)
    return (FUNCTION_OPERATIONS if is_function else bool(parts)) + sum(map(_operations, parts))


def _without_divisions(roles: Roles, term: Expr) -> tuple[Roles, Expr]:
    """An axis that an address divides, as one that joins heads does, becomes two."""
    for role, axes in roles.classes.items():
        for at, axis in enumerate(axes):
            if sizes := divisors_of(axis, term):
                outer, inner = (Axis.new(axis.name, n) for n in (axis.extent // sizes[0], sizes[0]))
                split = replace(roles, **{role: (*axes[:at], outer, inner, *axes[at + 1 :])})
                bounds = Bounds(split.batch + split.m + split.n + split.k)
                term = substitute(term, {axis.var: fused([outer, inner])})
                return _without_divisions(split, bounds.simplify(term))
    return roles, term
