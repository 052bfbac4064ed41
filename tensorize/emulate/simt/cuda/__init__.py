"""The NVIDIA front end: it runs the very PTX that the assembler is given."""

from __future__ import annotations

import functools
import hashlib
import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tensorize.emulate.simt.arguments import Argument, Span, Value
from tensorize.emulate.simt.build import FrontEnd
from tensorize.emulate.simt.cuda.builder import Builder
from tensorize.emulate.simt.cuda.encoding import encode
from tensorize.emulate.simt.cuda.functions import lower_kernel
from tensorize.emulate.simt.cuda.syntax import Function, Module, PtxError, parse
from tensorize.emulate.simt.cuda.tensor_map import tensor_map
from tensorize.emulate.simt.device import MAX_SHARED_BYTES, KernelFault, Program, Signature
from tensorize.runtime.cuda.context import capability_of
from tensorize.support.cache import cached

HERE = Path(__file__).parent
CUDA = FrontEnd("cuda", HERE / "machine", warp_size=32, has_fibers=False)
PROCESSOR_REGISTERS = 64 << 10
_INDEX = "kernels.json"


def _signature(module: Module, kernel: Function, capability: int, path: Path) -> Signature:
    builder, said = Builder(module, capability), kernel.directives
    layout = lower_kernel(builder, kernel)
    threads = math.prod(said.get("reqntid") or said.get("maxntid") or [0])
    # What each thread starts with, when the bounds share out a multiprocessor's.
    sharing = threads * math.prod(said.get("minnctapersm") or [0])
    registers = said.get("maxnreg") or [PROCESSOR_REGISTERS // sharing if sharing else 0]
    content, static_bytes = encode(builder, min(256, registers[0] // 8 * 8))
    path.write_bytes(content)
    return Signature(
        len(layout),
        threads or 1024,
        MAX_SHARED_BYTES - static_bytes,
        layout=layout,
        entry=path.name,
        block=said.get("reqntid", ()),
        cluster=said.get("reqnctapercluster", ()),
    )


def translate(
    module: Module, names: Collection[str], capability: int, folder: Path
) -> dict[str, Signature]:
    """Writes a file in the folder for each of these kernels."""
    return {
        name: _signature(module, module.functions[name], capability, folder / str(number))
        for number, name in enumerate(names)
    }


def kernels_of(module: Module) -> list[str]:
    return [name for name, x in module.functions.items() if x.is_kernel and x.body]


def refusal(error: PtxError, name: str) -> KernelFault:
    where = f"at line {error.line} of {name}" if error.line else f"in {name}"
    return KernelFault("unsupported" if error.is_unknown else "syntax", where, error.what)


@functools.cache
def _translator() -> bytes:
    sources = sorted([*HERE.rglob("*.py"), *HERE.parent.glob("*.py")])
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).digest()


class PtxProgram(Program):
    def __init__(self, text: str, capability: int = 80, name: str = "the PTX") -> None:
        """`capability` is 80 for sm_80. `name` stands for the text in messages."""

        def build(folder: Path) -> None:
            module = parse(text)
            made = translate(module, kernels_of(module), capability, folder)
            (folder / _INDEX).write_text(json.dumps(made))

        key = hashlib.sha256(_translator() + f"{capability} {text}".encode()).hexdigest()[:32]
        try:
            folder = cached("emulator", key, _INDEX, build)
        except PtxError as error:
            raise refusal(error, name) from None
        listed = json.loads((folder / _INDEX).read_text())
        super().__init__(name, CUDA, folder, {x: Signature(*y) for x, y in listed.items()})

    def arguments(self, kernel: Mapping[str, Any], spans: list[Span]) -> list[Argument]:
        maps = kernel.get("tensor_maps", ())
        return [*spans, *(Value(tensor_map(x), [(0, spans[x["argument"]])]) for x in maps)]


def load(facts: Mapping[str, Any], files: Mapping[str, bytes], unit: str) -> Program:
    name = f"{unit}.ptx"
    return PtxProgram(files[name].decode(errors="replace"), capability_of(facts), name)
