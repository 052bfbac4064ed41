"""Any workload that a user can name, as a `Workload`."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorize.frontend.binding import with_fallbacks
from tensorize.frontend.folder import Folder, as_folder
from tensorize.frontend.options import Assignments, parse_shapes, parse_sizes
from tensorize.frontend.shapes import ShapeBindings
from tensorize.frontend.torch import SUFFIX, require_pytorch
from tensorize.frontend.torch.traced import Traced
from tensorize.frontend.workload import Workload
from tensorize.sizes import is_fixed, typical
from tensorize.support.errors import TensorizeError, did_you_mean
from tensorize.support.text import check_typed, what_it_holds
from tensorize.workloads import catalog

_TVM_SUFFIXES = (".py", ".json")
_ONNX_KEY = re.compile(rb'"(ir_?version|opset_?import)"\s*:', re.IGNORECASE)
_FORMS = (
    "an ONNX or .pt2 file, a language model's folder, a TVMScript (.py) or TVM JSON file, "
    'an einsum string such as "ik,kj->ij", an index expression, or a name from the catalog'
)


@dataclasses.dataclass(frozen=True)
class _Options:
    shapes: ShapeBindings
    sizes: Mapping[str, int]
    dtype: Any
    arrays: Mapping[str, tuple[int, ...]]

    def allow_only(self, flags: str, form: str, advice: str) -> None:
        given = {
            "--shape": {**self.shapes.given, **self.shapes.ranges},
            "--size": self.sizes,
            "--dtype": self.dtype,
        }
        for flag, value in given.items():
            if value not in (None, {}, [], ()) and flag not in flags.split():
                raise TensorizeError(f"{flag} does not apply to {form}. {advice}")


def load_workloads(
    workload: Any,
    *,
    shapes: Assignments | None = None,
    sizes: Assignments | None = None,
    dtype: Any = None,
    assume: bool = False,
    fixed: bool = False,
    input_shapes: Mapping[str, tuple[int, ...]] | None = None,
) -> list[Workload]:
    """The workload, or every member of a suite. One that is loaded already stays as it is.

    Sizes that are left unbound or given a range vary. With `fixed` they take their typical
    values. With `assume` they are assumed, and a range stands for its upper bound.
    `input_shapes`, those of the user's own arrays, bind what `shapes` leaves unbound.
    """
    if isinstance(workload, Workload):
        return [workload]
    given, ranges = parse_shapes(shapes)
    upper_bounds = {name: high for name, (_, high) in ranges.items() if assume and high is not None}
    bindings = ShapeBindings(given | upper_bounds, assume, {} if assume else ranges)
    options = _Options(bindings, parse_sizes(sizes), dtype, input_shapes or {})
    members = list(_load(workload, options))
    if fixed and any(not is_fixed(*spec.shape) for spec in members[0].inputs):
        usual = {spec.name: tuple(map(typical, spec.shape)) for spec in members[0].inputs}
        members = list(_load(workload, dataclasses.replace(options, shapes=ShapeBindings(usual))))
    return [dataclasses.replace(x, assumed={**upper_bounds, **x.assumed}) for x in members]


def load_workload(workload: Any, **options: Any) -> Workload:
    """As `load_workloads`, for one workload."""
    if members := suite_members(workload):
        listed = ", ".join(name.rpartition("/")[2] for name in members)
        raise TensorizeError(
            f"{workload} is a suite of {len(members)} workloads. Name one, such as {members[0]}. "
            f"Its members are {listed}."
        )
    return load_workloads(workload, **options)[0]


def for_other_engines(workload: Workload) -> Workload:
    """With its ONNX model in a form that references and peers can open."""
    if not isinstance(workload.onnx_model, Path):
        return workload
    from tensorize.frontend.onnx.files import portable

    return dataclasses.replace(workload, onnx_model=portable(workload.onnx_model))


def suite_members(workload: Any) -> list[str]:
    """The names of a suite's members; none for any other workload."""
    if not isinstance(workload, str) or os.path.isfile(workload):
        return []
    return catalog.members(workload)


def _load(workload: Any, options: _Options) -> Iterator[Workload]:
    if folder := as_folder(workload):
        yield _load_decoder(folder, options)
    elif isinstance(workload, os.PathLike) or _is_in_home(workload):
        yield _load_file(Path(os.path.expanduser(os.fsdecode(workload))), options)
    elif not isinstance(workload, str):
        yield _load_object(workload, options)
    elif os.path.isfile(workload):
        yield _load_file(Path(workload), options)
    elif members := catalog.members(workload):
        yield from (_load_entry(name, options) for name in members)
    elif workload.lower() in catalog.entries():
        yield _load_entry(workload.lower(), options)
    elif _is_expression(workload, options):
        from tensorize.frontend.expression import load_expression

        options.allow_only("--size --dtype", "an expression", "Give its extents with --size.")
        yield load_expression(workload, options.sizes, options.dtype)
    elif Path(workload).suffix or os.path.isdir(workload):
        yield _load_file(Path(workload), options)
    else:
        check_typed(workload, f"{workload} is no file, and")
        suggestion = did_you_mean(workload, [*catalog.names(), *catalog.entries()])
        raise TensorizeError(
            f"'{workload}' is neither a file nor a name in the catalog.{suggestion} "
            f"Give {_FORMS} ({', '.join(catalog.names())})."
        )


def _load_decoder(folder: Folder, options: _Options) -> Workload:
    from tensorize.frontend.onnx import load_onnx
    from tensorize.frontend.onnx.decoders import Decoding

    options.allow_only("--shape", str(folder.path), "Use --precision and --weights for types.")
    folder.note_files()
    loaded = load_onnx(folder.model, options.shapes, Decoding(folder))
    # Other engines would take the file for the model that it declares, with its cache outside.
    return dataclasses.replace(
        loaded, name=folder.path.name, attachments=folder.attachments, onnx_model=None
    )


def _is_in_home(workload: Any) -> bool:
    return isinstance(workload, str) and workload.startswith("~/") and not os.path.exists(workload)


def _is_expression(text: str, options: _Options) -> bool:
    if text.lower().endswith((".onnx", SUFFIX, *_TVM_SUFFIXES)):
        return False
    # Letters alone are an einsum of one operand only if sizes come with them.
    is_one_operand = text.isalpha() and bool(options.sizes) and set(options.sizes) <= set(text)
    return is_one_operand or bool(re.search(r"->|[,=\[]", text))


def _load_entry(name: str, options: _Options) -> Workload:
    entry = catalog.entries()[name]
    if isinstance(entry, catalog.Einsum):
        from tensorize.frontend.expression import load_expression

        options.allow_only("--dtype", name, "Its sizes are fixed; write an einsum for others.")
        loaded = load_expression(entry.equation, entry.sizes, options.dtype)
    elif isinstance(entry, catalog.Program):
        options.allow_only("", name, "Its sizes and types are fixed; --precision lowers the types.")
        own = dataclasses.replace(options, sizes=entry.sizes, dtype=entry.dtype, arrays={})
        (loaded,) = _load(entry.write(), own)
        loaded = dataclasses.replace(loaded, numpy_function=entry.reference, numpy_peer=entry.peer)
    else:
        options.allow_only("--shape", name, "Use --shape for sizes and --precision for types.")
        loaded = _load_onnx(entry.build(), options, entry.default_sizes)
    return dataclasses.replace(loaded, name=name)


def _load_file(path: Path, options: _Options) -> Workload:
    if os.path.isdir(path):
        inside = sorted(path.glob("*.onnx"))
        example = f", such as {inside[0]}" if inside else ""
        raise TensorizeError(
            f"{path} is a folder. Name the model's file{example}. If it is a language model's, "
            "it lacks genai_config.json or config.json, and tokenizer.json."
        )
    if not os.path.exists(path):
        is_listable = os.path.isdir(path.parent) and os.access(path.parent, os.R_OK)
        siblings = os.listdir(path.parent) if is_listable else []
        suggestion = what_it_holds(path) or did_you_mean(path.name, siblings) or " Check the path."
        raise TensorizeError(f"{path} does not exist.{suggestion}")
    if not os.access(path, os.R_OK):
        raise TensorizeError(f"{path} cannot be read. Check its permissions.")
    if path.suffix.lower() == ".tzm":
        raise TensorizeError(
            f"{path} is a compiled artifact, which only `run` and `bench` take. "
            "Name the workload that it was compiled from."
        )
    options.allow_only("--shape", str(path), "Use --shape for sizes and --precision for types.")
    if path.suffix.lower() == SUFFIX:
        require_pytorch(str(path))
        from tensorize.frontend.torch.programs import trace_file

        return _load_object(trace_file(path), options)
    if path.suffix.lower() not in _TVM_SUFFIXES or _is_onnx_json(path):
        return _load_onnx(path, options, {})
    from tensorize.frontend.tvm_ir import load_tvm, read_tvm_file

    return load_tvm(read_tvm_file(path), str(path), options.shapes, options.arrays)


def _is_onnx_json(path: Path) -> bool:
    """TVM's modules have the same suffix."""
    is_json = path.suffix.lower() == ".json" and path.is_file()
    return is_json and bool(_ONNX_KEY.search(path.read_bytes()))


def _load_object(workload: Any, options: _Options) -> Workload:
    import onnx
    import tvm

    kind = "program" if isinstance(workload, Traced) else type(workload).__name__
    kinds = onnx.ModelProto | tvm.IRModule | tvm.tirx.PrimFunc | tvm.relax.Function | Traced
    if not isinstance(workload, kinds):
        raise TensorizeError(
            f"A {kind} is not a workload. Give an onnx.ModelProto, an IRModule, a PrimFunc, "
            f"a module or an exported program of PyTorch's, or a string: {_FORMS}."
        )
    options.allow_only("--shape", f"the {kind}", "Use shapes= for sizes and precision= for types.")
    if isinstance(workload, onnx.ModelProto):
        return _load_onnx(workload, options, {})
    if isinstance(workload, Traced):
        from tensorize.frontend.torch.load import load_traced

        return load_traced(workload, options.shapes, options.arrays)
    from tensorize.frontend.tvm_ir import load_tvm

    return load_tvm(workload, f"the {kind}", options.shapes, options.arrays)


def _load_onnx(source: Any, options: _Options, default_sizes: Mapping[str, int]) -> Workload:
    from tensorize.frontend.onnx import files, inputs, load_onnx

    shapes = options.shapes
    if options.arrays or default_sizes:
        model = files.read_model(source) if isinstance(source, Path) else source
        if declared := {name: x.shape for name, x in inputs.declared_inputs(model.graph).items()}:
            shapes = with_fallbacks(shapes, declared, options.arrays, default_sizes)
    return load_onnx(source, shapes)
