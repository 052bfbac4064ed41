"""A size in JSON: `{"size": [[factor, atom, ...], ...]}`, a sum of products."""

import math
from typing import Any

from tensorize.sizes.size import Atom, Quotient, Remainder, Size, Symbol, ordered


def encode(value: Any) -> Any:
    """For `json.dumps(default=...)`."""
    if isinstance(value, Size):
        return {"size": [[factor, *atoms] for atoms, factor in ordered(value)]}
    if isinstance(value, Symbol):
        return {"symbol": [value.name, value.low, value.high, value.typical]}
    if isinstance(value, Quotient | Remainder):
        return {value.sign: value.parts}
    raise TypeError(f"{type(value).__name__} has no JSON form")


def decode(data: dict[str, Any]) -> Any:
    """For `json.loads(object_hook=...)`."""
    if len(data) != 1:
        return data
    ((kind, parts),) = data.items()
    if kind == "symbol":
        return Symbol(str(parts[0]), *map(int, parts[1:]))
    if kind == "size":
        return sum(math.prod(x.size if isinstance(x, Atom) else x for x in term) for term in parts)
    if kind in (Quotient.sign, Remainder.sign):
        return divmod(parts[0], parts[1])[kind == Remainder.sign]
    return data
