"""Read Intel's device binaries, which are ELF files with a description in YAML."""

from __future__ import annotations

import ctypes
import io
import struct
from pathlib import Path
from typing import Any

import yaml

from tensorize.support.errors import MissingToolError
from tensorize.targets.intel.chips import Architecture

# The compiler's own entry, which it adds when a kernel calls a function that nothing defines.
SYMBOL_TABLE = "Intel_Symbol_Table_Void_Program"
TEXT = ".text."


def _elf(zebin: bytes) -> Any:
    from elftools.elf.elffile import ELFFile  # slow to load, and no other target needs it

    return ELFFile(io.BytesIO(zebin))


def kernel_code(zebin: bytes) -> dict[str, bytes]:
    sections = _elf(zebin).iter_sections()
    texts = {x.name.removeprefix(TEXT): x.data() for x in sections if x.name.startswith(TEXT)}
    return {name: code for name, code in texts.items() if name != SYMBOL_TABLE}


def undefined_functions(zebin: bytes) -> list[str]:
    tables = _elf(zebin).iter_sections("SHT_SYMTAB")
    symbols = (symbol for table in tables for symbol in table.iter_symbols())
    names = (symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF")
    # The driver fills in its own symbols when it loads the binary.
    return [name for name in names if name and not name.startswith(("__INTEL", "INTEL"))]


def usage(zebin: bytes, chip: Architecture) -> dict[str, dict[str, int]]:
    """For each kernel: its words of registers for a lane, and its bytes of other memory."""
    description = _elf(zebin).get_section_by_name(".ze_info")
    found = {}
    for kernel in yaml.load(description.data(), yaml.BaseLoader).get("kernels", ()):
        needs, buffers = kernel["execution_env"], kernel.get("per_thread_memory_buffers", ())
        found[kernel["name"]] = {
            "registers": int(needs["grf_count"]) * chip.lanes // int(needs["simd_size"]),
            # Scratch memory, and private arrays that did not become registers.
            "spill_bytes": sum(int(buffer["size"]) for buffer in buffers),
            "local_bytes": int(needs.get("slm_size", 0)),
        }
    return {name: facts for name, facts in found.items() if name != SYMBOL_TABLE}


def disassemble(zebin: bytes, chip: Architecture, library: Path) -> str:
    """`ocloc disasm` of older releases writes nothing for this format."""
    context, text = ctypes.c_void_p(), ctypes.c_char_p()
    failure = MissingToolError(
        f"{library} cannot disassemble code for {chip.name}. Use the libiga64 that came with "
        "ocloc, by putting its folder first on LD_LIBRARY_PATH."
    )
    try:
        iga = ctypes.CDLL(str(library))
    except OSError:
        raise failure from None
    # Each structure of options starts with its size.
    if iga.iga_context_create(struct.pack("QI4x", 16, chip.generation), ctypes.byref(context)):
        raise failure
    listings = []
    try:
        for name, code in kernel_code(zebin).items():
            arguments = struct.pack("I20x", 24), code, len(code), None, None, ctypes.byref(text)
            if iga.iga_context_disassemble(context, *arguments) or text.value is None:
                raise failure
            listings.append(f"{name}:\n{text.value.decode()}")
    finally:
        iga.iga_context_release(context)
    return "\n".join(listings)
