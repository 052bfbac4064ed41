"""The spellings of `--shape`, `--size` and `--dtype`."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorize.frontend.shapes import Range
from tensorize.sizes import LARGEST
from tensorize.support.errors import TensorizeError, did_you_mean
from tensorize.support.text import check_typed

# A mapping, "a=1,b=2", or several such strings, as a repeated flag gives.
Assignments = Mapping[str, Any] | str | Sequence[str]
Shape = int | tuple[int, ...]

DTYPES = (
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn", "float8_e8m0fnu"),
    *("int8", "uint8", "int4", "uint4", "int16", "uint16", "int32", "int64"),
)
_OTHER_NAMES = {
    "float64": "fp64 f64 double",
    "float32": "fp32 f32 float single",
    "float16": "fp16 f16 half",
    "bfloat16": "bf16 bfloat",
    "float8_e4m3fn": "e4m3 e4m3fn fp8_e4m3 fp8_e4m3fn",
    "float8_e5m2": "e5m2 fp8_e5m2",
    "float8_e4m3fnuz": "e4m3fnuz fp8_e4m3fnuz",
    "float8_e5m2fnuz": "e5m2fnuz fp8_e5m2fnuz",
    "float4_e2m1fn": "e2m1 e2m1fn fp4 fp4_e2m1 float4",
    "float8_e8m0fnu": "e8m0 ue8m0 e8m0fnu",
    **{f"int{bits}": f"i{bits} s{bits}" for bits in (4, 8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (4, 8, 16)},
}
_DTYPE_ALIASES = {other: name for name, others in _OTHER_NAMES.items() for other in others.split()}
_LARGEST_SIZE = 2**62


def type_name(value: Any) -> str:
    """NumPy's name for a type, from any usual spelling. What is no type stays, in lower case."""
    spelling = _spelling(value).lower()
    spelling = re.sub(r"^(torch|np|numpy|jnp|tf)\.", "", spelling)
    return _DTYPE_ALIASES.get(spelling, spelling)


def _spelling(dtype: Any) -> str:
    return str(getattr(dtype, "__name__", dtype)).strip()


def parse_sizes(sizes: Assignments | None) -> dict[str, int]:
    return {
        name: _size(value, f"--size {name}={value}", f"{name}=64")
        for name, value in _assignments(sizes, "--size", "m=128,k=64").items()
    }


def parse_shapes(shapes: Assignments | None) -> tuple[dict[str, Shape], dict[str, Range]]:
    """The bindings, and the ranges."""
    bindings: dict[str, Shape] = {}
    ranges: dict[str, Range] = {}
    for name, value in _assignments(shapes, "--shape", "input_ids=1x128").items():
        flag, example = f"--shape {name}={value}", f"{name}=128, or {name}=1x128 for a whole shape"
        value = value.strip() if isinstance(value, str) else value
        if isinstance(value, str) and ".." in value:
            ranges[name] = _range(name, value, flag)
            continue
        if isinstance(value, str) and not value.isdecimal():
            value = _extents(value)
        is_listed = isinstance(value, Iterable) and not isinstance(value, str)
        if is_listed and getattr(value, "ndim", True):
            bindings[name] = tuple(_size(extent, flag, example) for extent in value)
        else:
            bindings[name] = _size(value, flag, example)
    return bindings, ranges


def _range(name: str, text: str, flag: str) -> Range:
    ends = text.split("..", 1)
    low, high = (
        0 if end.strip() == "0" else _size(end, flag, f"{name}=1..512") if end.strip() else None
        for end in ends
    )
    if max(low or 0, high or 0) > LARGEST:
        raise TensorizeError(f"{flag} is beyond {LARGEST}. Leave the bound out, as in {name}=1..")
    if high is not None and (1 if low is None else low) > high:
        raise TensorizeError(f"{flag} is an empty range. Write {name}={high}..{low or 1}.")
    return low, high


def _extents(text: str) -> list[str]:
    """`1x128`, `1,128`, `(1, 128)` and their like."""
    if listed := re.fullmatch(r"(?:torch\.Size\()?(?:\[(.*)\]\)?|\((.*)\))", text):
        text = (listed[1] or listed[2] or "").strip().removesuffix(",")
        if not text:
            return []
    return re.split(r"\s*[xX*,\N{MULTIPLICATION SIGN}]\s*|\s+", text.strip())


def parse_dtypes(dtype: Any, tensors: Sequence[str]) -> dict[str, str]:
    """The type of each tensor: its own, else the one given without a name, else float32."""
    if isinstance(dtype, Mapping):
        named, common = _assignments(dtype, "--dtype", "A=uint8,B=int8"), []
    else:
        given = dtype if isinstance(dtype, list | tuple) else [] if dtype is None else [dtype]
        items = [item for text in given for item in _items(_spelling(text))]
        common = [_dtype(item) for item in items if "=" not in item]
        named = _assignments([item for item in items if "=" in item], "--dtype", "A=uint8,B=int8")
    if len(set(common)) > 1:
        raise TensorizeError(
            f"--dtype {','.join(common)} does not say which input has which type. "
            f"Write --dtype {','.join(map('='.join, zip(tensors, common, strict=False)))}."
        )
    for name in named:
        if name not in tensors:
            check_typed(name, f"--dtype {name}")
            raise TensorizeError(
                f"--dtype names {name}, which is not an input.{did_you_mean(name, tensors)} "
                f"The inputs are {', '.join(tensors)}; the output has the accumulator's type."
            )
    default = common[0] if common else "float32"
    return {name: _dtype(named.get(name, default)) for name in tensors}


def _dtype(value: Any) -> str:
    spelling, name = _spelling(value), type_name(value)
    if name not in DTYPES:
        check_typed(spelling, f"--dtype {spelling}")
        raise TensorizeError(
            f"--dtype: '{spelling}' is not a supported type.{did_you_mean(name, DTYPES)} "
            f"Choose from {', '.join(DTYPES)}."
        )
    return name


def _items(text: str) -> list[str]:
    """Commas part them, and so does a semicolon or a space after a value and before a name."""
    value, name = r"=\s*[^\s=,;]+(?:,\s*\d+[)\]]?)*", r"[^\s=,;]+\s*="
    text = re.sub(rf"({value})[\s;]+(?={name})", r"\1,", text.strip())
    return [item for item in text.rstrip(";").split(",") if item.strip()]


def _assignments(given: Assignments | None, flag: str, example: str) -> dict[str, Any]:
    if given is None or isinstance(given, Mapping):
        return {str(name): value for name, value in (given or {}).items()}
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise TensorizeError(f"{flag} takes a dict or a string such as {example}, not {given!r}.")
    found: dict[str, Any] = {}
    items: list[str] = []
    for text in texts:
        for at, item in enumerate(_items(text)):
            if at and re.fullmatch(r"\s*[-\d)\]][^=]*", item):  # the rest of `x=1,128`
                items[-1] += f",{item}"
            else:
                items.append(item)
    for item in items:
        name, _, value = (part.strip() for part in item.rpartition("="))
        if not name or not value:
            raise TensorizeError(f"{flag}: '{item}' is not NAME=VALUE. Write {flag} {example}.")
        if found.setdefault(name, value) != value:
            raise TensorizeError(f"{flag} gives {name} both {found[name]} and {value}. Keep one.")
    return found


def _size(value: Any, flag: str, example: str) -> int:
    if isinstance(value, str):
        check_typed(value, flag)
        if re.fullmatch(r"\s*[0-9]{1,30}(_[0-9]{3}){0,9}\s*", value):
            value = int(value.strip())
    try:
        value = -1 if isinstance(value, bool) else operator.index(value)
    except TypeError:
        value = -1
    if value < 0:
        raise TensorizeError(f"{flag}: a size is a whole number, 0 or more. Write {example}.")
    if value > _LARGEST_SIZE:
        raise TensorizeError(f"{flag}: no tensor can be that large. Give a smaller size.")
    return int(value)
