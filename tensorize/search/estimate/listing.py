"""Find a kernel's main loop in its disassembly, whatever the instruction set."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# As an assembler writes it, or as objdump does.
LABEL = re.compile(r"\s*(?:[0-9a-f]+ <)?([.\w$]+)>?:\s*$")
LOCAL_LABEL = re.compile(r"[.$]|L\d+$|_*\d*_?BB")
COMMENT = re.compile(r"/\*.*?\*/|//.*|(?<!\S)# .*")


class MachineCode(NamedTuple):
    instructions: int
    # Those that multiply and accumulate.
    products: int
    # The innermost loop with the most products; none if the products are in no loop.
    main_loop: Sequence[str]
    loop_products: int


def read_kernel(listings: Mapping[str, bytes], symbol: str, product: str) -> MachineCode | None:
    """`product` matches the instructions that do the work. None if the listings show none."""
    instructions: list[str] = []
    labels, loops = {}, []
    for line in _lines_of(listings, symbol):
        if label := LABEL.match(line):
            labels[label[1]] = len(instructions)
        elif line.strip() and not line.lstrip().startswith("."):
            instructions.append(line.strip() + " ")
            behind = (labels[word] for word in re.findall(r"[.\w$]+", line) if word in labels)
            loops += [range(start, len(instructions)) for start in behind]
    matches = [at for at, line in enumerate(instructions) if re.search(product, line)]
    if not matches:
        return None
    products = {loop: n for loop in loops if (n := sum(at in loop for at in matches))}
    innermost = [
        loop
        for loop in products
        if not any(x != loop and loop.start <= x.start and x.stop <= loop.stop for x in products)
    ]
    main = max(innermost, key=lambda loop: (products[loop], -len(loop)), default=range(0))
    main_loop = instructions[main.start : main.stop]
    return MachineCode(len(instructions), len(matches), main_loop, products.get(main, 0))


def _lines_of(listings: Mapping[str, bytes], symbol: str) -> list[str]:
    def lines(name: str) -> list[str]:
        return [COMMENT.sub("", x) for x in listings[name].decode(errors="replace").splitlines()]

    if f"{symbol}.s" in listings:  # with the functions that its threads run
        return lines(f"{symbol}.s")
    found, function = [], None
    for name in listings:
        if name.endswith(".s") and symbol.encode() in listings[name]:
            for line in lines(name):
                if (label := LABEL.match(line)) and not LOCAL_LABEL.match(label[1]):
                    function = label[1]
                elif function == symbol:
                    found.append(line)
    return found
