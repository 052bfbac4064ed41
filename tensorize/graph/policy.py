"""What the user allows the matcher to do."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tensorize.frontend.options import type_name
from tensorize.support.errors import TensorizeError

# This value concerns only what is multiplied by quantised weights, and converts it block by block.
BY_BLOCKS = "int8"
# This one loses nothing: it computes a float32 product from several narrower ones.
SPLIT = "split"
# The type that each value of `--precision` lets float32 operands be converted to.
PRECISIONS = {"keep": None, "fp16": "float16", "bf16": "bfloat16", "tf32": "tf32", BY_BLOCKS: None}
PRECISIONS[SPLIT] = None
# The bits of a code, for each value of `--weights`.
WEIGHTS = {"int8": 8, "int4": 4}
BLOCKS_OF_BYTES, OF_WEIGHTS = "blocks of int8", " weights"


def _matches(source: str, glob: str) -> bool:
    # A name such as `layers[0]` is also a pattern that does not match itself.
    # One from PyTorch is followed by its line.
    names = source, re.sub(r" \([^()]*:\d+\)$", "", source)
    return any(glob == x or fnmatchcase(x, glob) for x in names)


@dataclass(frozen=True)
class Policy:
    precision: str = "keep"
    keep_precision: tuple[str, ...] = ()
    # An instruction, a family, or "none".
    instruction: str | None = None
    weights: str | None = None

    @staticmethod
    def parse(
        precision: str = "keep",
        keep_precision: str | Iterable[str] | None = None,
        instruction: str | None = None,
        weights: str | None = None,
    ) -> Policy:
        names = {dtype: name for name, dtype in PRECISIONS.items() if dtype} | {"float32": "keep"}
        spelt = type_name(precision)
        name = names.get(spelt, spelt)
        if name not in PRECISIONS:
            raise TensorizeError(
                f"Unknown precision '{precision}'. Use one of {', '.join(PRECISIONS)}."
            )
        codes = None if weights is None else type_name(weights)
        if codes not in (None, *WEIGHTS):
            raise TensorizeError(f"Unknown --weights '{weights}'. Use {' or '.join(WEIGHTS)}.")
        given = () if keep_precision is None else keep_precision
        globs = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
        forced = "" if instruction is None else str(getattr(instruction, "name", instruction))
        return Policy(name, tuple(map(str, globs)), forced.strip().lower() or None, codes)

    @property
    def coarsest(self) -> str:
        """The name of the rounding that sets a comparison's tolerance."""
        if self.weights:
            return self.weights + OF_WEIGHTS
        return {BY_BLOCKS: BLOCKS_OF_BYTES, SPLIT: "keep"}.get(self.precision, self.precision)

    def exempts(self, *names: str) -> bool:
        return any(_matches(name, glob) for name in names for glob in self.keep_precision)

    def check_exemptions(self, sources: Sequence[str]) -> None:
        """A misspelt pattern would lower the very precision that it was meant to keep."""
        for glob in self.keep_precision if sources else ():
            if not any(_matches(source, glob) for source in sources):
                raise TensorizeError(
                    f"--keep-precision '{glob}' matches no contraction. Use the names that "
                    f"`tensorize check` shows, such as '{sources[0]}', with * for any text."
                )

    def lowered_type(self, *names: str) -> str | None:
        return None if self.exempts(*names) else PRECISIONS[self.precision]

    def beside_codes(self, allowed: str | None, *names: str) -> str | None:
        """The type for what meets quantised weights, where their file allows that one."""
        if self.exempts(*names):
            return None
        return {**PRECISIONS, "keep": allowed, SPLIT: allowed, BY_BLOCKS: "int8"}[self.precision]
