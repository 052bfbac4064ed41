"""What the stages need from a chip. One module per vendor provides it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tensorize.graph.ir import Opaque
from tensorize.kernels.kernel import Code, Config, Kernel, Space
from tensorize.rules.chip import Chip
from tensorize.runtime.artifact import Artifact, Step


@dataclass(frozen=True)
class Built:
    # What the artifact stores, by file name.
    files: Mapping[str, bytes]
    # What the executor must know, as JSON: required features, launch sizes.
    facts: Mapping[str, Any]
    # What `--emit` writes, by file name. Empty unless it was asked for.
    listings: Mapping[str, bytes] = field(default_factory=dict)
    # More of them, made from the finished artifact.
    exports: Callable[[Artifact], Mapping[str, bytes]] = field(default=lambda artifact: {})


class Target(Protocol):
    @property
    def chip(self) -> Chip:
        """What the matcher knows of it."""

    @property
    def executor(self) -> str:
        """The name of the executor that runs its artifacts."""

    def space(self, kernel: Kernel) -> Space:
        """The configurations of a kernel that has a mapping."""

    def generate(self, kernel: Kernel, config: Config | None) -> Code:
        """`config` is a normalised one for a kernel with a mapping, and otherwise None."""

    def generate_opaque(self, node: Opaque) -> Code:
        """Its arguments are positions in `node.arguments`."""

    def build(self, functions: Mapping[str, Any], steps: Sequence[Step], emit: bool) -> Built:
        """Compile the functions, by symbol, that the steps launch."""
