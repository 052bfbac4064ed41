"""Compare an ONNX model with its reference node by node, on a copy with more outputs."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx

from tensorize.frontend.onnx.inference import declaration
from tensorize.frontend.onnx.names import module_path, node_name
from tensorize.frontend.onnx.ops import microsoft_quantised as microsoft
from tensorize.frontend.onnx.order import needed_in_order, reads
from tensorize.frontend.workload import Arrays, Workload
from tensorize.measure.compare import Difference, compare
from tensorize.measure.reference import reference_answer
from tensorize.measure.terms import term_sizes
from tensorize.runtime.model import Model
from tensorize.support.errors import TensorizeError

# Compiles a model, for the shapes of these inputs, as the workload was compiled.
Compiler = Callable[[onnx.ModelProto, Arrays], Model]
# What these round can land a whole step away for a difference in the last bit.
_QUANTISERS = {"QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"}
_QUANTISERS |= {name for name in microsoft.OPERATORS if name.startswith("Q")}
_QUANTISERS |= {"DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}
_STEPS = 255
_GIVEN = " of the reference"
# A quantised model that is further from its reference has a fault, whatever its parts show.
MOST_DRIFT = 0.25


def quantises(workload: Workload) -> bool:
    """Whether it rounds activations to codes as it runs."""
    model = workload.onnx_model
    if isinstance(model, Path):
        model = onnx.load(model, format="protobuf", load_external_data=False)
    inputs = [spec.name for spec in workload.inputs]
    return model is not None and any(map(_is_quantiser, _varying(model, inputs)))


def _is_quantiser(node: onnx.NodeProto) -> bool:
    in_blocks = any(x.name == "accuracy_level" and x.i == 4 for x in node.attribute)
    return in_blocks or node.op_type in _QUANTISERS


def terms_of(workload: Workload, inputs: Arrays) -> Callable[[], Arrays]:
    """For `compare`. Where a last bit moves a code by a step, moves say nothing about terms."""
    return lambda: {} if quantises(workload) else term_sizes(workload, inputs)


def _varying(model: onnx.ModelProto, inputs: Iterable[str]) -> Iterator[onnx.NodeProto]:
    """The nodes that depend on the inputs' values, in order."""
    graph, depends = model.graph, set(inputs)
    known = dict.fromkeys([*depends, *(x.name for x in graph.initializer)])
    for node in needed_in_order(graph.node, [x.name for x in graph.output], known):
        if depends.intersection(reads(node)) and node.op_type not in ("Shape", "Size"):
            depends.update(node.output)
            yield node


@dataclass(frozen=True)
class Nodes:
    workload: Workload
    model: onnx.ModelProto
    inputs: Arrays
    compiler: Compiler
    tolerance: float

    def between_quantisers(self, also: Container[str] = ()) -> list[Difference]:
        """Whatever reads a quantised tensor gets the reference's, so no step's error spreads."""
        made = ((x, node) for node in _varying(self.model, self.inputs) for x in node.output if x)
        cuts = {x: node for x, node in made if _is_quantiser(node) or x in also}
        return self._differences(cuts, cut=set(cuts))

    def first_that_differs(self) -> str:
        """A sentence for the notes."""
        varying = _varying(self.model, self.inputs)
        makers = {x: n for n in varying if "Sequence" not in n.op_type for x in n.output if x}
        cut = {name for name, node in makers.items() if _is_quantiser(node)}
        try:
            differences = self._differences(makers, cut)
        except TensorizeError as error:
            return f"The nodes could not be compared one by one: {error}"
        first = next((x for x in differences if x.differs), None)
        return (
            f"The first node that differs is {first.detail}"
            if first
            else "No node differs while every result is kept, so fusing them is at fault."
        )

    def _differences(self, makers: dict[str, onnx.NodeProto], cut: set[str]) -> list[Difference]:
        """For the tensors of `makers` in order, then for the model's other outputs."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        graph, outputs = model.graph, [x.name for x in model.graph.output]
        graph.output.extend(onnx.ValueInfoProto(name=x) for x in makers if x not in outputs)
        names = tuple(dict.fromkeys([*makers, *outputs]))
        wider = replace(self.workload, onnx_model=model, outputs=names, numpy_function=None)
        expected = reference_answer(wider, self.inputs).outputs
        given = {**self.inputs, **{name + _GIVEN: expected[name] for name in cut}}
        for node in graph.node:
            node.input[:] = [name + _GIVEN * (name in cut) for name in node.input]
        graph.input.extend(declaration(x + _GIVEN, expected[x]) for x in sorted(cut))
        results, differences = self.compiler(model, given).run(given), []
        terms = cache(partial(term_sizes, wider, given))
        for name in names:
            got, wanted = results[name], np.asarray(expected[name])
            (found,) = compare({name: got}, {name: wanted}, self.tolerance, terms)
            are_codes = name in cut and got.dtype.kind in "iu" and got.shape == wanted.shape
            if are_codes and found.differs:
                steps, node = got.astype("int64") - wanted, makers[name]
                # Where its zero point rounds the other way, all its values move with that.
                if node.op_type == "DynamicQuantizeLinear" and name == node.output[0]:
                    steps -= sum(int(results[x]) - int(expected[x]) for x in node.output[2:] if x)
                found = Difference(name, True, 0.0) if self._is_rounding(np.abs(steps)) else found
            if name in makers and found.differs:
                node = makers[name]
                where = f"{module_path(node) or node_name(node)} ({node.op_type})"
                found = replace(found, detail=f"{where}: {found.detail}")
            differences.append(found)
        return differences

    def _is_rounding(self, steps: np.ndarray) -> bool:
        """Only values within the tolerance of a step's edge may fall on its other side."""
        slack = self.tolerance * _STEPS
        return bool(steps.max() <= 1 + slack and np.count_nonzero(steps) <= 1 + slack * steps.size)
