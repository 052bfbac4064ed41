"""Trace a module, an exported program or a `.pt2` file."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from tensorize.frontend.dimensions import usual_size
from tensorize.frontend.torch.arrays import TYPES, type_name
from tensorize.frontend.torch.eager import Eager
from tensorize.frontend.torch.operators import CLAIMED, decompositions
from tensorize.frontend.torch.quiet import quietly
from tensorize.frontend.torch.symbols import (
    NoFormula,
    as_symbol,
    expression_of,
    extent_of,
    hint_of,
    requirements_of,
)
from tensorize.frontend.torch.traced import Traced
from tensorize.frontend.torch.translate import Translator
from tensorize.sizes import Symbol
from tensorize.sizes.requirement import Requirement
from tensorize.sizes.tensors import TensorSpec
from tensorize.support import notes
from tensorize.support.errors import TensorizeError, cause_of
from tensorize.support.text import what_it_holds

_BY_DYNAMO = 'or call it through torch.compile(module, backend="tensorize")'


def trace_file(path: Path) -> Traced:
    notes.reading(path)
    try:
        with quietly(), path.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:  # its errors share no narrower base
        cause = (
            cause_of(error.__context__ or error)
            if zipfile.is_zipfile(path)
            else "it is no ZIP file"
        )
        raise TensorizeError(
            f"{path} is cut short, or PyTorch {torch.__version__} cannot read it as an exported "
            f"program ({cause}). Write it with torch.export.save. If it names a library's own "
            f"types, import that, and load it from Python.{what_it_holds(path)}"
        ) from None
    return _traced(program, path.stem)


def trace(workload: Any, example_inputs: Any) -> Traced:
    if isinstance(workload, ExportedProgram):
        return _traced(workload, "the exported program")
    module = getattr(workload, "_orig_mod", workload)  # that of torch.compile
    name = type(module).__name__
    if example_inputs is None:
        raise TensorizeError(
            f"A {name} is traced on an example. Add example_inputs=(x,), or a dict by name. For "
            "sizes that vary, give what torch.export.export returns, with its dynamic_shapes."
        )
    is_named, is_listed = (isinstance(example_inputs, x) for x in (Mapping, tuple | list))
    given = (
        ((), dict(example_inputs))
        if is_named
        else (example_inputs if is_listed else [example_inputs], {})
    )
    # One tensor in two places would be traced as one input.
    positional, named = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, given)
    try:
        with quietly(), torch.no_grad():
            program = torch.export.export(module, tuple(positional), named)
    except Exception as error:
        raise TensorizeError(
            f"torch.export cannot trace {name}: {cause_of(error)}. Correct that, {_BY_DYNAMO}."
        ) from error
    return _traced(program, name)


def _traced(original: ExportedProgram, name: str) -> Traced:
    table = torch.export.default_decompositions()
    table.update(decompositions())
    for operator in (x for x in CLAIMED if x in table):
        del table[operator]
    with quietly():
        program = original.run_decompositions(table)
        nodes, signature = {x.name: x for x in program.graph.nodes}, program.graph_signature
        given = [nodes[x.arg.name] for x in signature.input_specs if x.kind == InputKind.USER_INPUT]
        inputs = dict(zip(_input_names(original), given, strict=True))
        inputs = {x: node for x, node in inputs.items() if _varies(node)}
        symbols = _symbols(inputs, program.range_constraints)
        translator = Translator(symbols)
        for input_name, node in inputs.items():
            translator.add_input(node, _spec(input_name, node.meta["val"], symbols))
        weights = {**program.state_dict, **program.constants}
        for spec in (x for x in signature.input_specs if x.kind != InputKind.USER_INPUT):
            translator.add_weight(nodes[spec.arg.name], _weight(weights, spec))
        translator.add(x for x in nodes.values() if x.users)
        outputs = dict(_outputs(program, nodes, name))
        for output_name, node in outputs.items():
            translator.add_output(node, output_name)
        if not outputs:
            raise TensorizeError(f"{name} returns no tensor. Make its `forward` return one.")
        names = _input_names(original), _leaf_names(original.call_spec.out_spec)
        constants = {x: node.meta.get("val") for x, node in zip(names[0], given, strict=True)}
        eager = Eager(original, constants, names[1], list(outputs))
        requirements = tuple(_requirements(original, program, given, symbols))
        return translator.finish(name, requirements=requirements, module=eager)


def _varies(node: Node) -> bool:
    """Other arguments were taken as constants."""
    return isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt)


def _paths(spec: Any) -> list[tuple[Any, ...]]:
    """The keys that lead to each leaf. Libraries' own containers list theirs as a dict does."""
    if spec.is_leaf():
        return [()]
    keys, children = getattr(spec.context, "_fields", spec.context), spec.children()
    if not (isinstance(keys, list | tuple) and len(keys) == len(children)):
        keys = range(len(children))
    return [(key, *rest) for key, x in zip(keys, children, strict=True) for rest in _paths(x)]


def _parameters(program: ExportedProgram) -> list[str]:
    return program.module_call_graph[0].signature.forward_arg_names or []


def _input_names(program: ExportedProgram) -> list[str]:
    """Those of `forward`'s parameters, and for a list or a dict the keys within."""
    parameters, names = _parameters(program), []
    for is_named, first, *rest in _paths(program.call_spec.in_spec):
        head = parameters[first] if not is_named and first < len(parameters) else first
        names.append("_".join(map(str, (head, *rest))))
    return _distinct(names)


def _leaf_names(spec: Any) -> list[str]:
    names = ("_".join(map(str, path)) for path in _paths(spec))
    return _distinct([f"output_{x}" if x[:1].isdigit() else x or "output" for x in names])


def _distinct(names: Sequence[str]) -> list[str]:
    return [x + "_" * names[:at].count(x) for at, x in enumerate(names)]


def _symbols(inputs: Mapping[str, Node], bounds: Mapping[Any, Any]) -> dict[Any, Symbol]:
    """Each is named after the first axis that has it, or else that depends on it."""
    axes = [
        (name, axis, len(shape), size)
        for name, node in inputs.items()
        for shape in [getattr(node.meta["val"], "shape", ())]
        for axis, size in enumerate(shape)
    ]
    symbols: dict[Any, Symbol] = {}
    for name, axis, rank, size in sorted(axes, key=lambda x: not expression_of(x[3]).is_Symbol):
        for x in sorted(expression_of(size).free_symbols - symbols.keys(), key=str):
            is_own = expression_of(size) == x
            usual = max((is_own and hint_of(size)) or 1, usual_size("", axis, rank))
            known = bounds.get(x) or size.node.shape_env.var_to_range[x]
            symbol = as_symbol(f"{name}[{axis}]" if is_own else str(x), known, usual)
            # PyTorch traces as if sizes were 2 or more, and then takes 1 too.
            low = 1 if symbol.low <= 2 else symbol.low
            symbols[x] = Symbol(symbol.name, low, symbol.high, symbol.typical)
    return symbols


def _spec(name: str, fake: Any, symbols: Mapping[Any, Symbol]) -> TensorSpec:
    if isinstance(fake, torch.SymInt):
        return TensorSpec(name, (), "int64")
    if fake.dtype not in TYPES or fake.layout != torch.strided:
        raise TensorizeError(
            f"The input '{name}' is {fake.dtype} and {fake.layout}, which is not supported. "
            f"Give dense tensors of booleans or real numbers, {_BY_DYNAMO}."
        )
    return TensorSpec(name, tuple(extent_of(n, symbols) for n in fake.shape), type_name(fake.dtype))


def _weight(weights: Mapping[str, Any], spec: Any) -> torch.Tensor:
    tensor = weights.get(spec.target)
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
        raise TensorizeError(
            f"'{spec.target or spec.arg.name}' is no tensor with data. Load the module's weights "
            f"before it is exported, {_BY_DYNAMO}."
        )
    return tensor


def _outputs(program: ExportedProgram, nodes: Mapping[str, Node], name: str) -> Iterator[Any]:
    specs = program.graph_signature.output_specs
    for spec in specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            raise TensorizeError(
                f"{name} changes its '{spec.target}' as it runs, and an artifact's weights are "
                f"constant. Call `eval()` on it first, {_BY_DYNAMO}."
            )
    results = (x for x in specs if x.kind == OutputKind.USER_OUTPUT)
    for output, spec in zip(_leaf_names(program.call_spec.out_spec), results, strict=True):
        if spec.arg.name in nodes and _varies(nodes[spec.arg.name]):
            yield output, nodes[spec.arg.name]


def _requirements(
    original: ExportedProgram,
    program: ExportedProgram,
    given: Sequence[Node],
    symbols: Mapping[Any, Symbol],
) -> Iterator[Requirement]:
    """What tracing assumed of the inputs' sizes, as where `forward` branched on one."""
    asserted = program.graph.find_nodes(
        op="call_function", target=torch.ops.aten._assert_scalar.default
    )
    conditions = [x.args[0].meta["val"] for x in asserted if isinstance(x.args[0], Node)]
    fakes = [x.meta.get("val") for x in given]
    positional, named = pytree.tree_unflatten(fakes, program.call_spec.in_spec)
    arguments = dict(zip(_parameters(original), positional, strict=False)) | named
    scope = {
        "L": arguments | {"args": positional, "flat_args": fakes},
        "math": math,
        "torch": torch,
    }
    scope |= {"max": torch.sym_max, "min": torch.sym_min}
    try:
        # These are Python, which PyTorch itself runs before each call.
        conditions += [eval(code, scope) for code in getattr(original, "_guards_code", ())]
        for condition in map(expression_of, conditions):
            if condition.free_symbols and condition.free_symbols <= symbols.keys():
                yield from requirements_of(condition, symbols)
    except (NoFormula, LookupError, TypeError, AttributeError) as error:
        raise TensorizeError(
            f"The program holds only under a condition that cannot be checked ({error}). Export "
            f"it with fixed sizes or with named `Dim`s, {_BY_DYNAMO}."
        ) from None
