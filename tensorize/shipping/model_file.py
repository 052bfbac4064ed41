"""An export's `model.bin`: a header, the weights and the code, and then the runtime's tables.

`library/export.h` describes the tables that follow the program's own.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from tensorize.frontend.folder import DESCRIPTION, TOKENIZER
from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.cpu import LIBRARY
from tensorize.runtime.cuda.context import capability_of
from tensorize.runtime.cuda.tensor_maps import swizzle_of, type_of
from tensorize.runtime.dlpack import NAMED_TYPES, SIZED_TYPES
from tensorize.runtime.program import Program
from tensorize.runtime.tables import Tables
from tensorize.shipping.features import BITS
from tensorize.sizes.tensors import TensorSpec
from tensorize.support.errors import TensorizeError
from tensorize.support.integers import ALIGNMENT

VERSION = 1
_HEADER = struct.Struct("<8sqqqQQ16x")
_TABLES = ("about", "features", "images", "elements", "launches", "maps", "tokens", "expected")
_CODES = {f"{name}{n}": (code, n) for code, name in SIZED_TYPES.items() for n in (8, 16, 32, 64)}
_CODES |= {name: (code, 8) for code, name in NAMED_TYPES.items()}
_MOST_MAP_RANK, _PIECE_WORDS = 5, 1 << 20


class ModelFile:
    """Making one refuses what the library could not run."""

    def __init__(self, artifact: Artifact) -> None:
        plan, self._parts, self._end = artifact.plan, list[np.ndarray](), _HEADER.size
        program = Program(plan)
        tables, weights = program.tables, self._add(artifact.intact_weights())
        if plan.executor == "cuda":
            images = _add_launches(tables, plan, program.kernels, artifact.files)
            chip = capability_of(plan.facts), plan.facts["chip"].endswith("a")
        else:
            _add_features(tables, plan)
            images, chip = [artifact.files[LIBRARY]], (0, False)
        names = tables.text(plan.target), tables.text(plan.platform)
        tables.add("about", *names, *chip, weights, artifact.weights.size)
        for image in images:
            tables.add("images", self._add(image + b"\0"), len(image))
        for spec in (*plan.inputs, *plan.outputs):
            tables.add("elements", *_element_of(spec))
        expected = _add_tokens(tables, artifact) if DESCRIPTION in artifact.files else {}
        for symbol in program.symbols:
            tables.add("expected", 0 if chip[0] else expected.get(symbol.name, 0))
        self._program = self._add(program.packed() + tables.packed(_TABLES))

    def _add(self, content: bytes | np.ndarray) -> int:
        start, whole = self._end, np.frombuffer(content, np.uint8)
        lines, tail = np.split(whole, [whole.size // ALIGNMENT * ALIGNMENT])
        self._parts += [lines, np.pad(tail, (0, -tail.size % ALIGNMENT))]
        self._end += lines.size + self._parts[-1].size
        return start

    def write(self, file: BinaryIO) -> None:
        """The checksum is Fletcher's, on 64-bit words."""
        total, of_sums = self._program, 0
        for words in (x.view(np.uint64) for x in self._parts):
            for at in range(0, words.size, _PIECE_WORDS):
                sums = np.cumsum(words[at : at + _PIECE_WORDS]) + np.uint64(total)
                total, of_sums = int(sums[-1]), (of_sums + int(sums.sum())) % 2**64
        file.write(_HEADER.pack(b"TZEXPORT", VERSION, self._end, self._program, total, of_sums))
        file.writelines(x.data for x in self._parts)


def _element_of(spec: TensorSpec) -> tuple[int, int]:
    if spec.dtype not in _CODES:
        raise TensorizeError(
            f"'{spec.name}' is {spec.dtype}, which a C program cannot pass by DLPack as "
            "the kernels hold it. Cast it inside the model, from or to a wider type."
        )
    return _CODES[spec.dtype]


def _add_features(tables: Tables, plan: Plan) -> None:
    for name in plan.facts["features"]:
        if name not in BITS[plan.platform]:
            raise TensorizeError(
                f"This artifact needs the feature {name}, for which the library cannot test a "
                "processor. Compile it without the instruction that needs that."
            )
        tables.add("features", tables.text(name), *BITS[plan.platform][name])


def _add_launches(
    tables: Tables, plan: Plan, names: Iterable[str], files: Mapping[str, bytes]
) -> list[bytes]:
    """Gives the modules' images."""
    units: dict[str, int] = {}
    for name in names:
        kernel = plan.facts["kernels"][name]
        grid, block = ([*kernel[key], 1, 1][:3] for key in ("grid", "block"))
        if plan.variation and name in plan.variation.blocks:
            grid = [0, 1, 1]
        maps = kernel.get("tensor_maps", ())
        module, first_map = units.setdefault(kernel["file"], len(units)), len(tables.rows["maps"])
        needs = kernel["shared_bytes"], kernel.get("persistent", 0) * kernel.get("cluster", 1)
        tables.add("launches", module, *grid, *block, *needs, first_map, len(maps))
        for fields in maps:
            tables.add("maps", *_map_row(fields))
    return [files[f"{unit}.{kind}"] for unit in units for kind in ("cubin", "ptx")]


def _map_row(fields: Mapping[str, Any]) -> Sequence[int]:
    is_im2col = "box" not in fields
    row = [fields["argument"], fields["offset"], type_of(fields), len(fields["extents"])]
    row += [swizzle_of(fields), is_im2col, fields.get("channels", 0), fields.get("pixels", 0)]
    for key in ("extents", "strides", "steps", "lower" if is_im2col else "box", "upper"):
        row += [*fields.get(key, ()), *[0] * _MOST_MAP_RANK][:_MOST_MAP_RANK]
    return row


def _add_tokens(tables: Tables, artifact: Artifact) -> Mapping[str, int]:
    """Gives the sizes that a sequence expects."""
    from tensorize.decoding.sequence import expected_sizes
    from tensorize.decoding.vocabulary import Vocabulary

    description = json.loads(artifact.files[DESCRIPTION])
    vocabulary = Vocabulary(artifact.files[TOKENIZER], "the artifact")
    for token, text in enumerate(vocabulary.bytes_of(artifact.plan.outputs[0].shape[0])):
        tables.add("tokens", tables.text(text), len(text), token in description["stop_tokens"])
    return expected_sizes()
