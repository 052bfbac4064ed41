"""Inputs of three sizes for each of the catalog's models that have branches, loops or counts."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tensorize.measure.inputs import aligned
from tensorize.sizes import symbols_in, value_of
from tensorize.sizes.tensors import TensorSpec

Arrays = dict[str, np.ndarray]
# From a model's inputs to arrays for them, by a label.
Cases = Callable[[Sequence[TensorSpec]], dict[str, Arrays]]


def _floats(*shape: int) -> np.ndarray:
    return aligned(np.random.default_rng(shape).standard_normal(shape), "float32")


def _tokens(count: int, most: int) -> np.ndarray:
    return np.random.default_rng(count).integers(1, most, (1, count))


def _piper(_: Sequence[TensorSpec]) -> dict[str, Arrays]:
    """Its noise is scaled by 0, so that engines can be compared."""
    scales = np.array([0, 1, 0], "float32")
    return {
        str(n): {"input": _tokens(n, 130), "input_lengths": np.array([n]), "scales": scales}
        for n in (13, 60, 200)
    }


def _kokoro(_: Sequence[TensorSpec]) -> dict[str, Arrays]:
    voice, speed = _floats(1, 256) / 16, np.ones(1, "float32")
    return {
        str(n): {"input_ids": _tokens(n, 150), "style": voice, "speed": speed} for n in (7, 20, 50)
    }


def _decoder(heard: int) -> Cases:
    """The first step, of one token and of several, and later ones with a cache."""

    def step(specs: Sequence[TensorSpec], length: int, past: int) -> Arrays:
        by_name = {"batch": 1, "decoder": length, "past": past, "encoder": heard}
        symbols = symbols_in(n for spec in specs for n in spec.shape)
        sizes = {x: by_name[x.name.partition("_")[0]] for x in symbols}
        arrays = {}
        for spec in specs:
            shape = [value_of(n, sizes) for n in spec.shape]
            is_real = spec.dtype == "float32"
            arrays[spec.name] = _floats(*shape) / 8 if is_real else np.ones(shape, spec.dtype)
        return arrays | {
            "input_ids": _tokens(length, 1000),
            "use_cache_branch": np.array([past > 0]),
        }

    steps = (1, 0), (4, 0), (24, 0), (1, 4), (1, 37), (1, 200)
    return lambda specs: {f"{n}+{past}": step(specs, n, past) for n, past in steps}


def _shaped(*shapes: tuple[int, ...]) -> Cases:
    return lambda specs: {"x".join(map(str, x)): {specs[0].name: _floats(*x)} for x in shapes}


CASES: Mapping[str, Cases] = {
    "piper": _piper,
    "kokoro": _kokoro,
    "kokoro-int8": _kokoro,
    "whisper-tiny-decoder": _decoder(1500),
    "flan-t5-small-decoder": _decoder(100),
    "detr": _shaped((1, 3, 224, 224), (1, 3, 333, 500), (2, 3, 480, 640)),
    "unet": _shaped((1, 3, 64, 64), (1, 3, 160, 240), (2, 3, 256, 256)),
    "detector": _shaped((1, 3, 160, 160), (1, 3, 333, 500), (2, 3, 640, 640)),
    "bilstm": _shaped((16, 1, 128), (128, 1, 128), (100, 16, 128)),
}
