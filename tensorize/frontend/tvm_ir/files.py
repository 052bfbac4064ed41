"""Read a module or a function from TVMScript or from TVM's JSON."""

import __future__

import io
import json
import linecache
import re
import sys
import traceback
import types
from pathlib import Path
from typing import Any, TypeVar

import tvm
from tvm import IRModule, relax, tirx

from tensorize.frontend.tvm_ir.opened import noting_files
from tensorize.support import notes
from tensorize.support.errors import TensorizeError, cause_of
from tensorize.support.text import decoded, what_it_holds

_FUNCTIONS = (relax.Function, tirx.PrimFunc)
_RENAMED = (
    " This TVM spells tvm.script.tir as tvm.script.tirx, T.block as T.sblock, and "
    "@T.prim_func, for a function with blocks, as @T.prim_func(s_tir=True)."
)


def read_tvm_file(path: Path) -> Any:
    is_json = path.suffix.lower() == ".json"
    remedy = "tvm.ir.save_json(mod)" if is_json else "mod.script(show_meta=True)"
    notes.reading(path)
    try:
        text = io.StringIO(decoded(path.read_bytes()), newline=None).read()
    except UnicodeError as error:
        raise TensorizeError(
            f"{path} is not a text file in UTF-8 ({error}). Save it as that, or write it again "
            f"from {remedy}.{what_it_holds(path)}"
        ) from None
    if not text.strip():
        raise TensorizeError(f"{path} is empty. Write it again from {remedy}.")
    if is_json:
        return _from_json(path, text)
    with noting_files():
        return _from_script(path, text)


def _from_json(path: Path, text: str) -> Any:
    remedy = f"Write it again from tvm.ir.save_json(mod), with TVM {tvm.__version__}."
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TensorizeError(
            f"{path} is cut short or is not JSON ({error}). {remedy}{what_it_holds(path)}"
        ) from None
    if not isinstance(document, dict) or not {"nodes", "root_index"} <= set(document):
        raise TensorizeError(f"{path} is JSON, but not a TVM module. {remedy}")
    try:
        program = tvm.ir.load_json(text)
    except Exception as error:
        raise TensorizeError(f"TVM cannot read {path}: {cause_of(error)}. {remedy}") from error
    if not isinstance(program, (IRModule, *_FUNCTIONS)):
        raise TensorizeError(f"{path} holds a {type(program).__name__}, not a module. {remedy}")
    return program


def _from_script(path: Path, text: str) -> Any:
    try:
        names = _run(path, text)
    except (Exception, SystemExit) as error:
        raise TensorizeError(_script_failure(path, text, error)) from error
    modules = {name: value for name, value in names.items() if isinstance(value, IRModule)}
    found = modules or {name: x for name, x in names.items() if isinstance(x, _FUNCTIONS)}
    if not found:
        raise TensorizeError(
            f"{path} defines no IRModule, Relax function or PrimFunc at its top level. "
            "Define one with @I.ir_module or @T.prim_func, or assign one to a variable."
        )
    program = found.get("main", next(iter(found.values())))
    if "main" not in found and not all(program.same_as(other) for other in found.values()):
        raise TensorizeError(
            f"{path} defines several workloads: {', '.join(found)}. "
            f"Choose one with a last line such as `main = {list(found)[-1]}`."
        )
    return program


def _run(path: Path, text: str) -> dict[str, Any]:
    """Run the file as Python would, with the imports that TVM prints as comments."""
    from tvm.script import ir, relax, tirx
    from tvm.tirx.layout import Axis

    imports = {"tvm": tvm, "I": ir, "T": tirx, "R": relax, "Axis": Axis, "TypeVar": TypeVar}
    path = path.resolve()
    # TVM prints a symbolic size as a TypeVar, which its own parser can evaluate in an
    # annotation and Python cannot.
    flags = __future__.annotations.compiler_flag if "TypeVar(" in text else 0
    code = compile(text, path, "exec", flags, dont_inherit=True)
    script = types.ModuleType("__workload__")
    vars(script).update(imports, __file__=str(path))
    sys.modules[script.__name__] = script  # where TVM's parser looks for a class's source
    linecache.cache[str(path)] = len(text), None, list(io.StringIO(text)), str(path)
    sys.path.insert(0, str(path.parent))
    try:
        exec(code, vars(script))
    finally:
        sys.path.remove(str(path.parent))
        del sys.modules[script.__name__]
        linecache.cache.pop(str(path), None)
    return vars(script)


def _script_failure(path: Path, text: str, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
    cause = cause_of(error)
    if isinstance(error, SyntaxError):
        lines, cause = [error.lineno], error.msg
    elif isinstance(error, SystemExit):
        cause = 'it exits; move that under `if __name__ == "__main__":`'
    elif located := re.search(r"--> .*:(\d+):\d+", str(error)):
        lines = [int(located[1])]
    line = lines[-1] if lines else None
    where = f", line {line}" if line else ""
    advice = " Correct the script."
    if "# Metadata omitted" in text:
        advice = " Its constants were left out: print it with mod.script(show_meta=True)."
    elif re.search(r"import tir\b|T\.block\(", text) or ("sblock" in text and "s_tir" not in text):
        advice = _RENAMED
    elif not (line and any(text.split("\n")[: line - 1])):  # it may be no script at all
        advice += what_it_holds(path)
    return f"{path}{where}: {cause}.{advice}"
