"""Choose the instruction and the operand order for each contraction, or say why there is none."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tvm_ffi
from tvm import tirx

from tensorize.frontend.quantised import Quantised
from tensorize.graph.ir import Graph, Stage
from tensorize.graph.mapping import Decision, Mapping, Refusal, Roles, Status
from tensorize.graph.policy import PRECISIONS, Policy
from tensorize.graph.tables import looked_up
from tensorize.intrin import registry
from tensorize.intrin.instruction import Form, Instruction, Unit
from tensorize.intrin.operands import InVector
from tensorize.rules.chip import Chip
from tensorize.rules.contraction import classify, operands
from tensorize.rules.denormals import LEAST_SAFE, smallest_in
from tensorize.rules.filters.banding import MOST_FILTERS, Filter
from tensorize.rules.filters.bands import Band
from tensorize.rules.filters.costs import MATRIX_MACS_PER_CYCLE
from tensorize.rules.lookalikes import LookAlike
from tensorize.rules.signs import align_signs
from tensorize.sizes import is_fixed, typical
from tensorize.support.errors import TensorizeError
from tensorize.tir.dtypes import exact_type, holds
from tensorize.tir.expressions import (
    Buffer,
    Expr,
    Var,
    as_choice,
    dtype_of,
    loads_in,
    shape_of,
    substitute,
    vars_in,
)

# Rough costs in cycles, which only have to rank the two operand orders.
PLAIN_LANES = 8
CONTIGUOUS_COPY, WINDOW_COPY = 0.125, 4
# A constant B is packed ahead and lets the result take its best layout.
CONSTANT_B_DISCOUNT = 0.25
HALVES = ("float16", "bfloat16")
# Only for so many rows, of so few terms, is the cost of converting a row weighed.
MANY_ROWS, SHORT_SUM, ROW_CYCLES = 256, 8, 12
SHORT = Refusal(
    "thin",
    "Its sums are so short that converting their terms takes longer than a narrower instruction "
    "saves. Nothing to change.",
)


@dataclass(frozen=True, eq=False)
class _Factor:
    value: Expr
    dtype: str
    is_constant: bool
    # The axes that move along the last dimension of what it reads.
    contiguous: frozenset[Var]
    # Whether some index joins a reduced axis to an axis of m or n, as a convolution's does.
    is_window: bool


@dataclass(frozen=True, eq=False)
class _Form:
    """A contraction with its operands in one of their two orders."""

    stage: Stage
    roles: Roles
    a: _Factor
    b: _Factor
    summed_in: str

    def fits(self, instruction: Instruction, lowered: str | None) -> bool:
        types = self.a.dtype, self.b.dtype
        return self.summed_in == instruction.c.dtype and takes(instruction, types, lowered)

    def cycles(self, instruction: Instruction | None) -> float:
        m, n, k = map(typical, self.roles.shape)
        if instruction is None:
            work = float(m * -(-n // PLAIN_LANES) * k)
        else:
            per_cycle = instruction.shape.n * instruction.shape.k
            per_cycle = MATRIX_MACS_PER_CYCLE if instruction.unit is Unit.MATRIX else per_cycle
            issued = typical(Mapping(self.roles, instruction).issued_macs)
            work = issued / max(typical(self.roles.batches), 1) / per_cycle
        if self.b.is_constant:
            return work * CONSTANT_B_DISCOUNT
        columns = {axis.var for axis in self.roles.n}
        copy = CONTIGUOUS_COPY if self.b.contiguous & columns else 1
        packing = n * k * (WINDOW_COPY if self.b.is_window else copy)
        a_in_rows = self.a.is_constant or self.a.contiguous & {axis.var for axis in self.roles.k}
        c_in_rows = bool(self.stage.axes) and self.stage.axes[-1].var in columns
        return work + packing + (0 if a_in_rows else m * k / 2) + (0 if c_in_rows else m * n)


def takes(record: Instruction, types: Sequence[str], lowered: str | None) -> bool:
    """Whether it multiplies such operands exactly, or with float32 rounded to `lowered`."""
    return all(
        holds(operand.dtype, dtype) or (dtype, operand.dtype) == ("float32", lowered)
        for operand, dtype in zip((record.a, record.b), types, strict=True)
    )


def match(graph: Graph, chip: Chip) -> None:
    """Decide for each contraction, and put its operands in order."""
    named = forced_records(chip, graph.policy)
    tables = {x for x in looked_up(graph) if not isinstance(graph.constants[x], Quantised)}
    if graph.origins is None:  # a body is only a part of the model
        stages = [x for part in graph.with_bodies for x in part.stages]
        graph.policy.check_exemptions([name for x in stages for name in x.names])

    def decided(stage: Stage) -> list[Stage]:
        if isinstance(origin := stage.origin, LookAlike):
            stages, decision = [stage], origin.decision
        else:
            stages, decision = _Matcher(stage, graph, chip, named, tables).decide()
        return [x.with_reduction(decision=decision) if x.origin else x for x in stages]

    graph.rewrite(lambda stage: decided(stage) if stage.origin else stage)


def decide(stage: Stage, graph: Graph, chip: Chip) -> list[Stage]:
    """For one contraction that a later pass has rewritten."""
    named = forced_records(chip, graph.policy)
    stages, decision = _Matcher(stage, graph, chip, named, set()).decide()
    return [x.with_reduction(decision=decision) if x.origin else x for x in stages]


def choose_signs(graph: Graph, chip: Chip) -> None:
    """An instruction that the user forces takes the operands as they are."""
    named = forced_records(chip, graph.policy)
    if named is None or any(record.on_request for record in named):
        align_signs(graph, chip.instructions)


def forced_records(chip: Chip, policy: Policy) -> list[Instruction] | None:
    if policy.instruction is None:
        return None
    if policy.instruction == "none":
        return []
    named = registry.usable(policy.instruction)
    present = [record for record in named if record.needs <= chip.features]
    if not present:
        raise TensorizeError(
            f"The target {chip.name} has no {policy.instruction}, which needs "
            f"{' and '.join(sorted(named[0].needs))}. Choose a --target that has it; "
            "code for a chip that is absent runs under emulation."
        )
    return [record for record in present if record.is_plain] or None


def allowed_records(chip: Chip, policy: Policy, form: Form) -> list[Instruction]:
    """The chip's scaled or sparse instructions, as far as `--instruction` leaves them open."""
    every = registry.available(chip.features, form)
    return [x for x in every if policy.instruction in (None, x.name, x.family)]


def with_remark(stage: Stage, code: str, message: str) -> Stage:
    """On why it missed a better instruction than the one that it has."""
    assert stage.reduction and stage.reduction.decision
    old = stage.reduction.decision.refusal
    refusal = Refusal(code, f"{message} {old.message}", old.fix) if old else Refusal(code, message)
    return stage.with_reduction(decision=replace(stage.reduction.decision, refusal=refusal))


def _forms(stage: Stage, graph: Graph, chip: Chip) -> list[_Form]:
    roles = classify(stage)
    free, reduced = ({axis.var for axis in axes} for axes in (roles.m + roles.n, roles.k))

    def factor(value: Expr) -> _Factor:
        reads, dtype = loads_in(value), exact_type(value)
        if dtype == "bfloat16" and chip.flushes_bfloat16:
            dtype = "float32" if (smallest_in(value, graph.constants) or 1) < LEAST_SAFE else dtype
        lasts = [
            [at for at, n in zip(read.indices, shape_of(read.source), strict=True) if n != 1][-1:]
            for read in reads
        ]
        indices = (vars_in(at) for read in reads for at in read.indices)
        is_window = any(used & free and used & reduced for used in indices)
        return _Factor(value, dtype, graph.is_constant(value), frozenset(vars_in(lasts)), is_window)

    (a, b), dtype = map(factor, operands(stage)), dtype_of(stage.term)
    turned = stage.with_reduction(term=tirx.Mul(b.value, a.value))
    return [_Form(stage, roles, a, b, dtype), _Form(turned, classify(turned), b, a, dtype)]


class _Matcher:
    def __init__(
        self,
        stage: Stage,
        graph: Graph,
        chip: Chip,
        named: list[Instruction] | None,
        tables: set[Buffer],
    ) -> None:
        self.graph, self.chip, self.policy = graph, chip, graph.policy
        self.requested = [record for record in named or () if record.on_request]
        self.forced = [] if self.requested else named or []
        self.is_off = named == []
        self.forms, self.names = _forms(stage, graph, chip), stage.names
        self.strongest = chip.strongest_unit
        shape = self.forms[0].roles.shape
        self.is_thin = 1 in shape[:2]
        # One row is multiplied as fast by a table that is left as it lies, and so is held once.
        self.reads_table = not tables.isdisjoint(stage.reads)
        is_filter = is_fixed(stage.points) and min(shape[:2]) <= MOST_FILTERS
        self.filter = Filter(stage, graph, chip) if is_filter else None

    def decide(self) -> tuple[list[Stage], Decision]:
        lowered, mapping = self._lowered_type(), None
        if band := self._band(lowered):
            stages, roles, mapping = band.stages(self.graph), band.mapping.roles, band.mapping
        else:
            form, mapping = self._map(lowered)
            if lowered and (exact := self._faster_unconverted(form, mapping)):
                return [exact[0].stage], Decision(
                    exact[0].roles, exact[1], Status.UNPROFITABLE, SHORT
                )
            stages, roles = [form.stage], form.roles
            if mapping and _is_symmetric(form):
                mapping = replace(mapping, is_symmetric=True)
            if mapping and as_choice(form.a.value):
                mapping = replace(mapping, may_skip_padding=self._is_finite(form.b))
        if mapping and self.requested and self._is_strongest(mapping):
            return stages, self._with_request(mapping)
        if mapping and self.forced:
            mapping = replace(mapping, is_forced=mapping.instruction in self.forced)
        if self._is_strongest(mapping):
            return stages, Decision(roles, mapping, Status.MATCHED)
        return stages, Decision(roles, mapping, *self._explain(lowered))

    def _faster_unconverted(
        self, form: _Form, mapping: Mapping | None
    ) -> tuple[_Form, Mapping] | None:
        """A CPU converts A by rows, and each of those has a cost however short it is."""
        (m, _, k), record = map(typical, form.roles.shape), mapping and mapping.instruction
        is_optional = "float32" in (form.a.dtype, form.b.dtype) and not self.forced
        if not (
            record
            and is_optional
            and record.a.dtype in HALVES
            and k <= SHORT_SUM
            and m >= MANY_ROWS
        ):
            return None
        vectors = [x for x in self.chip.instructions if isinstance(x.a, InVector)]
        exact = self._best(self.forms, vectors, None)
        converted = form.cycles(record) + ROW_CYCLES * m
        return exact if exact and exact[0].cycles(exact[1].instruction) < converted else None

    def _lowered_type(self) -> str | None:
        """A GPU uses the leave that quantised weights bring for 16 bits, and a CPU for integers."""
        known = (self.graph.constants.get(x) for x in self.forms[0].stage.reads)
        records = [x for x in known if isinstance(x, Quantised)]
        if not records or any(isinstance(x.a, InVector) for x in self.chip.instructions):
            return self.policy.lowered_type(*self.names)
        allowed = self.policy.beside_codes(records[0].allows, *self.names)
        return "bfloat16" if allowed == "int8" else allowed

    def _is_finite(self, factor: _Factor) -> bool:
        arrays = (self.graph.constants[read.source] for read in loads_in(factor.value))
        is_float = "float" in factor.dtype
        return not is_float or (factor.is_constant and all(np.isfinite(x).all() for x in arrays))

    def _with_request(self, mapping: Mapping) -> Decision:
        assert mapping.instruction is not None
        types = mapping.instruction.types
        if requested := tuple(record for record in self.requested if record.types == types):
            return Decision(mapping.roles, replace(mapping, requested=requested), Status.MATCHED)
        message = f"{self.policy.instruction} does not multiply {types[0]} by {types[1]}."
        return Decision(mapping.roles, mapping, Status.MATCHED, Refusal("fallback", message))

    def _band(self, lowered: str | None) -> Band | None:
        """The fastest band: on a forced instruction, or else if it pays."""
        if self.filter is None or self.is_off or not self.filter.windows:
            return None
        forced = list(self._bands(self.filter, self.forced, lowered))
        bands = forced or list(self._bands(self.filter, self.chip.instructions, lowered))
        if not bands or (not forced and self._best(self.forms, self.forced, lowered)):
            return None
        band = min(bands, key=self.filter.cycles)
        return band if forced or self.filter.pays(band) else None

    def _bands(self, of: Filter, records: list[Instruction], lowered: str | None) -> Iterator[Band]:
        matrix = [record for record in records if record.unit is Unit.MATRIX]
        for form in self.forms:
            usual = self._best([form], matrix, lowered)
            for record in records:
                is_usual = record.unit is not Unit.MATRIX or (
                    usual and usual[1].instruction is record
                )
                if is_usual and form.fits(record, lowered):
                    yield from of.bands(record, form.a.value)

    def _is_strongest(self, mapping: Mapping | None) -> bool:
        return bool(mapping and mapping.instruction and mapping.instruction.unit is self.strongest)

    def _map(self, lowered: str | None) -> tuple[_Form, Mapping | None]:
        if choice := self._best(self.forms, self.forced, lowered):
            return choice
        forms, records = self.forms, [] if self.is_off else self.chip.instructions
        if self.is_thin:
            forms = [form for form in forms if _streams_along_n(form) and not self.reads_table]
            records = [record for record in records if record.unit is not Unit.MATRIX]
        wanted = {record.types for record in self.requested}
        alike = [record for record in records if record.types in wanted]
        in_place = [form for form in forms if self.requested and _has_b_in_place(form, lowered)]
        for some, among in ((in_place, alike), (forms, alike), (forms, records)):
            if choice := self._best(some, among, lowered):
                return choice
        if self.is_thin:
            return self.forms[0], None
        form = min(forms, key=lambda form: form.cycles(None))
        return form, Mapping(form.roles, None)

    def _best(
        self, forms: list[_Form], records: list[Instruction], lowered: str | None
    ) -> tuple[_Form, Mapping] | None:
        def rank(pair: tuple[_Form, Instruction]) -> tuple[float, ...]:
            form, record = pair
            wanted = [lowered if x.dtype == "float32" else x.dtype for x in (form.a, form.b)]
            widened = (record.a.dtype != wanted[0]) + (record.b.dtype != wanted[1])
            # Matrix instructions of one type run at one rate, so their table's order decides.
            order = kinds.index((record.family, record.a.staged_bytes, record.shape))
            table = (widened, order) if record.unit is Unit.MATRIX else (0, 0)
            issued = typical(Mapping(form.roles, record).issued_macs)
            return -record.unit.strength, *table, form.cycles(record), widened, issued

        fitting = [(form, r) for r in records for form in forms if form.fits(r, lowered)]
        if not fitting:
            return None
        kinds = [(x.family, x.a.staged_bytes, x.shape) for x in records]
        form, record = min(fitting, key=rank)
        return form, Mapping(form.roles, record)

    def _explain(self, lowered: str | None) -> tuple[Status, Refusal]:
        if self.strongest is None:
            message = f"tensorize has no instruction for {self.chip.name}, so plain code runs."
            return Status.UNMATCHED, Refusal("target", message)
        top = [record for record in self.chip.instructions if record.unit is self.strongest]
        choice = self._best(self.forms, top, lowered)
        if choice is None:
            return Status.UNMATCHED, self._wrong_type(top)
        assert choice[1].instruction is not None
        named, fix = self.policy.instruction, f"--instruction {choice[1].instruction.name}"
        if self.is_off or self._best(self.forms, self.forced, lowered):
            message = f"--instruction {named} keeps it off the {self.strongest} unit."
            return Status.UNMATCHED, Refusal("instruction", message, fix)
        if self.filter and self.filter.windows:
            message = (
                f"A filter reaches the {self.strongest} unit only as a band of mostly zeros, and "
                f"other code is estimated to be as fast. {fix} uses the band anyway."
            )
            return Status.UNPROFITABLE, Refusal("thin", message)
        message = (
            "One side has a single row, so no element is used twice and reading them takes all "
            "the time. Plain code is as fast; nothing to change."
        )
        return Status.UNPROFITABLE, Refusal("thin", message)

    def _wrong_type(self, top: list[Instruction]) -> Refusal:
        form = self.forms[0]
        a, b, total = form.a.dtype, form.b.dtype, form.summed_in
        types = f"Both operands are {a}" if a == b else f"The operands are {a} and {b}"
        summed = "" if total in (a, b) else f", summed in {total}"
        message = (
            f"{types}{summed}, and no {self.strongest} instruction of {self.chip.name} "
            "takes that exactly."
        )
        for name, lowered in PRECISIONS.items():
            if lowered is None or self._best(self.forms, top, lowered) is None:
                continue
            if self.policy.exempts(*self.names):
                return Refusal("dtype", f"{message} --keep-precision exempts it from conversion.")
            band = self._band(lowered)
            converted, mapping = (form, band.mapping) if band else self._map(lowered)
            is_short = not band and self._faster_unconverted(converted, mapping)
            if self._is_strongest(mapping) and not is_short:
                return Refusal("dtype", message, f"--precision {name}")
            is_thin = self.is_thin or is_short
            why = "It is too thin to gain" if is_thin else "--instruction keeps it"
            return Refusal("dtype", f"{message} {why} from --precision {name}.")
        return Refusal("dtype", message)


def _is_symmetric(form: _Form) -> bool:
    m, n = form.roles.m, form.roles.n
    if not (len(m) == len(n) == 1 and m[0].extent == n[0].extent):
        return False
    return bool(
        tvm_ffi.structural_equal(substitute(form.a.value, {m[0].var: n[0].var}), form.b.value)
    )


def _has_b_in_place(form: _Form, lowered: str | None) -> bool:
    """Whether an instruction could read B as it lies. Only 16-bit elements can be transposed."""
    is_along_k = bool(form.b.contiguous & {axis.var for axis in form.roles.k})
    return form.b.is_constant or is_along_k or lowered in HALVES or form.b.dtype in HALVES


def _streams_along_n(form: _Form) -> bool:
    """Whether a vector by a matrix can read the matrix in whole vectors, as a tile does."""
    m, n, _ = form.roles.shape
    along_n = bool(form.b.contiguous & {axis.var for axis in form.roles.n})
    along_n &= not any(loads_in(read.indices) for read in loads_in(form.b.value))
    return m == 1 and n != 1 and (form.b.is_constant or (along_n and not form.b.is_window))
