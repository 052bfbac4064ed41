"""Read Intel's device binaries, which are ELF files with a description in YAML."""

from __future__ import annotations

import ctypes
import re
import struct
from pathlib import Path

from tensorize.support.errors import MissingToolError
from tensorize.targets.intel.chips import Architecture

# The compiler's own entry, which it adds when a kernel calls a function that nothing defines.
SYMBOL_TABLE = "Intel_Symbol_Table_Void_Program"


def sections(zebin: bytes) -> dict[str, bytes]:
    (table,), (count, names) = (
        struct.unpack_from("<Q", zebin, 40),
        struct.unpack_from("<HH", zebin, 60),
    )
    rows = [struct.unpack_from("<I20xQQ", zebin, table + 64 * i) for i in range(count)]
    text = zebin[rows[names][1] :][: rows[names][2]]
    return {text[n:].partition(b"\0")[0].decode(): zebin[at : at + size] for n, at, size in rows}


def kernel_code(zebin: bytes) -> dict[str, bytes]:
    texts = {
        x.removeprefix(".text."): code for x, code in sections(zebin).items() if x[:6] == ".text."
    }
    return {name: code for name, code in texts.items() if name != SYMBOL_TABLE}


def undefined_functions(zebin: bytes) -> list[str]:
    parts = sections(zebin)
    symbols = struct.iter_unpack("<IBBH16x", parts.get(".symtab", b""))
    names = (parts[".strtab"][at:].partition(b"\0")[0] for at, _, _, home in symbols if home == 0)
    # The driver fills in its own symbols when it loads the binary.
    return [x.decode() for x in names if x and not x.startswith((b"__INTEL", b"INTEL"))]


def usage(zebin: bytes, chip: Architecture) -> dict[str, dict[str, int]]:
    """For each kernel: its words of registers for a lane, and its bytes of other memory."""
    description = sections(zebin)[".ze_info"].decode().partition("kernels:")[2]
    entries = re.split(
        r"^  - name: +(\w+)$", re.split(r"^\w", description, flags=re.M)[0], flags=re.M
    )
    found = {}
    for name, entry in zip(entries[1::2], entries[2::2], strict=True):
        numbers = {key: int(n) for key, n in re.findall(r"(\w+): +(\d+)$", entry, re.M)}
        buffers = re.findall(r"usage: +\w+\s+size: +(\d+)", entry)
        found[name] = {
            "registers": numbers["grf_count"] * chip.lanes // numbers["simd_size"],
            # Scratch memory, and private arrays that did not become registers.
            "spill_bytes": sum(map(int, buffers)),
            "local_bytes": numbers.get("slm_size", 0),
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
