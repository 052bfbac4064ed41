"""The spellings of `--shape`, `--size` and `--dtype`."""

import difflib
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorize.errors import TensorizeError

# A mapping, "a=1,b=2", or several such strings, as a repeated flag gives.
Assignments = Mapping[str, Any] | str | Sequence[str]
Shape = int | tuple[int, ...]

DTYPES = (
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
    *("int8", "uint8", "int4", "uint4", "int16", "uint16", "int32", "int64"),
)
_DTYPE_ALIASES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_LARGEST_SIZE = 2**62


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, after a space; or nothing."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


def parse_sizes(sizes: Assignments | None) -> dict[str, int]:
    return {
        name: _size(value, f"--size {name}={value}", f"{name}=64")
        for name, value in _assignments(sizes, "--size", "m=128,k=64").items()
    }


def parse_shapes(
    shapes: Assignments | None, *, allow_ranges: bool
) -> tuple[dict[str, Shape], dict[str, int]]:
    """The bindings, and those of them that are the upper bound of a range."""
    bindings: dict[str, Shape] = {}
    upper_bounds: dict[str, int] = {}
    for name, value in _assignments(shapes, "--shape", "input_ids=1x128").items():
        flag, example = f"--shape {name}={value}", f"{name}=128, or {name}=1x128 for a whole shape"
        if isinstance(value, str) and ".." in value:
            low, high = (_size(end, flag, f"{name}=1..512") for end in value.split("..", 1))
            if low > high:
                raise TensorizeError(f"{flag} is an empty range. Write {name}={high}..{low}.")
            if not allow_ranges:
                raise TensorizeError(
                    f"{flag} is a range, which only `check` takes: compiled models have fixed "
                    f"shapes. Give one size, such as --shape {name}={high}."
                )
            bindings[name] = upper_bounds[name] = high
            continue
        if isinstance(value, str) and "x" in value.lower():
            value = value.lower().split("x")
        if isinstance(value, Iterable) and not isinstance(value, str):
            bindings[name] = tuple(_size(extent, flag, example) for extent in value)
        else:
            bindings[name] = _size(value, flag, example)
    return bindings, upper_bounds


def parse_dtypes(dtype: Any, tensors: Sequence[str]) -> dict[str, str]:
    """The type of each tensor: its own, else the one given without a name, else float32."""
    if isinstance(dtype, Mapping):
        named, common = dict(dtype), []
    else:
        given = dtype if isinstance(dtype, list | tuple) else [] if dtype is None else [dtype]
        items = [item for text in given for item in getattr(text, "__name__", str(text)).split(",")]
        common = [_dtype(item) for item in items if "=" not in item]
        named = _assignments([item for item in items if "=" in item], "--dtype", "A=uint8,B=int8")
    if len(set(common)) > 1:
        raise TensorizeError(
            f"--dtype {','.join(common)} does not say which input has which type. "
            f"Write --dtype {','.join(map('='.join, zip(tensors, common, strict=False)))}."
        )
    for name in named:
        if name not in tensors:
            raise TensorizeError(
                f"--dtype names {name}, which is not an input.{did_you_mean(name, tensors)} "
                f"The inputs are {', '.join(tensors)}; the output has the accumulator's type."
            )
    default = common[0] if common else "float32"
    return {name: _dtype(named.get(name, default)) for name in tensors}


def _dtype(value: Any) -> str:
    spelling = getattr(value, "__name__", str(value)).strip()
    name = _DTYPE_ALIASES.get(spelling.lower(), spelling.lower())
    if name not in DTYPES:
        raise TensorizeError(
            f"--dtype: '{spelling}' is not a supported type.{did_you_mean(name, DTYPES)} "
            f"Choose from {', '.join(DTYPES)}."
        )
    return name


def _assignments(given: Assignments | None, flag: str, example: str) -> dict[str, Any]:
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise TensorizeError(f"{flag} takes a dict or a string such as {example}, not {given!r}.")
    found: dict[str, Any] = {}
    for item in (item for text in texts for item in text.split(",") if item.strip()):
        name, _, value = (part.strip() for part in item.rpartition("="))
        if not name or not value:
            raise TensorizeError(f"{flag}: '{item}' is not NAME=VALUE. Write {flag} {example}.")
        if found.setdefault(name, value) != value:
            raise TensorizeError(f"{flag} gives {name} both {found[name]} and {value}. Keep one.")
    return found


def _size(value: Any, flag: str, example: str) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,30}\s*", value):
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
        raise TensorizeError(f"{flag}: a size is a whole number, 0 or more. Write {example}.")
    if value > _LARGEST_SIZE:
        raise TensorizeError(f"{flag}: no tensor can be that large. Give a smaller size.")
    return operator.index(value)
