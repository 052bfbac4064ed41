"""Compare a compiled model's outputs with a reference's."""

import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from tensorize.frontend.workload import Arrays, Workload
from tensorize.measure.compare import Difference, compare, default_tolerance, is_finite
from tensorize.measure.inputs import from_carriers, made_up_inputs
from tensorize.measure.nodes import MOST_DRIFT, Compiler, Nodes, quantises, terms_of
from tensorize.measure.reference import Answer, reference_answer, whole_model
from tensorize.runtime.model import Model
from tensorize.sizes import Symbol, symbols_in, value_of
from tensorize.sizes.requirement import Requirement, nearest_fit
from tensorize.sizes.tensors import TensorSpec, symbols_in_shapes
from tensorize.support.errors import TensorizeError


@dataclass(frozen=True)
class Verification:
    workload: str
    ok: bool
    evidence: str
    reference: str
    # The largest error of any element, over its scale.
    max_error: float
    tolerance: float
    # Where outputs differ, and anything that weakens the comparison.
    notes: tuple[str, ...]
    # A suite's workloads.
    members: tuple["Verification", ...] = ()
    # Nothing differs, but some output had no number to compare.
    untested: bool = False

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "max_error": min(self.max_error, sys.float_info.max),  # JSON has no infinity
            "members": [member.to_json() for member in self.members],
        }


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is None or (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        return
    raise TensorizeError(
        f"The tolerance {tolerance} is not a number from 0 up. Give one like 1e-4."
    )


def verify_model(
    workload: Workload,
    model: Model,
    precision: str,
    inputs: Arrays | None,
    tolerance: float | None,
    compiler: Compiler | None = None,
) -> Verification:
    """With a `compiler`, a mismatch is looked into node by node."""
    is_given = tolerance is not None
    if tolerance is None:
        tolerance = default_tolerance(workload, precision)

    notes: list[str] = []

    def attempt(arrays: Arrays) -> tuple[Answer, list[Difference]]:
        outputs = model.run(arrays)  # first, because it is what checks the inputs
        answer = reference_answer(workload, arrays)
        differences = compare(outputs, answer.outputs, tolerance, terms_of(workload, arrays))
        if compiler is None or not _differ(differences):
            return answer, differences
        if (whole := whole_model(workload)) is None:
            return answer, differences
        nodes = Nodes(workload, whole, arrays, compiler, tolerance)
        drift = largest_error(differences)
        if quantises(workload) and not is_given and drift <= MOST_DRIFT:
            pieces = nodes.between_quantisers()
            if not _differ(pieces):
                notes.append(
                    "It quantises as it runs, so each part was checked on the reference's inputs. "
                    f"From end to end, steps that round the other way add up to {drift:.2g}."
                )
                return answer, [x for x in pieces if x.ok]
        notes.append(nodes.first_that_differs())
        return answer, differences

    if inputs is not None:
        answer, differences = attempt(from_carriers(inputs, model.inputs))
    else:
        differences = []
        for specs in _sizes_to_try(model.inputs, model.outputs, workload.requirements):
            answer, found = attempt(made_up_inputs(specs))
            # Agreeing on NaN shows little, and usually comes from the root of a negative input.
            if not _differ(found) and not is_finite(answer.outputs):
                answer, again = attempt(made_up_inputs(specs, positive=True))
                found += again
            differences += found
            if _differ(found):
                break
        tested = {x.output for x in differences if not x.is_untested}
        differences = [x for x in differences if not (x.is_untested and x.output in tested)]
    is_ok, details = all(x.ok for x in differences), dict.fromkeys(x.detail for x in differences)
    return Verification(
        workload=workload.name,
        ok=is_ok,
        evidence=model.evidence,
        reference=answer.reference,
        max_error=largest_error(differences),
        tolerance=tolerance,
        notes=tuple(filter(None, [*notes, *details, answer.note])),
        untested=not (is_ok or _differ(differences)),
    )


def _differ(differences: Sequence[Difference]) -> bool:
    return any(x.differs for x in differences)


def _sizes_to_try(
    specs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], requirements: Sequence[Requirement]
) -> list[tuple[TensorSpec, ...]]:
    """The typical sizes, the least, and some that fit no tile."""
    symbols, extents = symbols_in_shapes(specs), [n for x in outputs for n in x.shape]

    def least(symbol: Symbol) -> int:
        """0 only for what adds to a result, as a decoder's cache does. Else little is compared."""
        adds = symbol in symbols_in(extents) and all(value_of(n, {symbol: 0}) != 0 for n in extents)
        return symbol.low if adds else min(max(symbol.low, 1), symbol.high)

    choices = [
        {x: x.typical for x in symbols},
        {x: least(x) for x in symbols},
        {x: min(x.high, least(x) + (2 if x.typical < 8 else 36)) for x in symbols},
    ]
    allowed = [fit for sizes in choices if (fit := nearest_fit(sizes, requirements)) is not None]
    shaped = (
        tuple(replace(x, shape=tuple(value_of(n, sizes) for n in x.shape)) for x in specs)
        for sizes in allowed or choices
    )
    return list(dict.fromkeys(shaped))


def of_suite(name: str, members: Sequence[Verification]) -> Verification:
    return Verification(
        workload=name,
        ok=all(member.ok for member in members),
        evidence="hardware" if all(x.evidence == "hardware" for x in members) else "emulated",
        reference=", ".join(dict.fromkeys(member.reference for member in members)),
        max_error=max(member.max_error for member in members),
        tolerance=max(member.tolerance for member in members),
        notes=tuple(f"{x.workload}: {note}" for x in members for note in x.notes),
        members=tuple(members),
        untested=not all(members) and all(x.ok or x.untested for x in members),
    )


def largest_error(differences: Sequence[Difference]) -> float:
    return max((difference.error for difference in differences), default=0.0)
