"""What one of TVM's `llvm` targets says of its processor."""

from collections.abc import Mapping
from typing import Any

from tensorize.support import host


def triple_of(description: Mapping[str, Any], architecture: str) -> str:
    """A TVM target without a triple is for the host, unless it names a processor of this kind."""
    is_named = description.get("mcpu") not in (None, "generic", "native")
    return str(description.get("mtriple", architecture if is_named else host.architecture()))


def changes_in(description: Mapping[str, Any]) -> list[str]:
    """The features that it adds or takes away, each as `+avx2` is."""
    changes = description.get("mattr", [])
    return changes.split(",") if isinstance(changes, str) else [str(x) for x in changes]


def is_host(description: Mapping[str, Any]) -> bool:
    is_unnamed = description.get("mcpu") in (None, "native") and not description.get("mattr")
    return is_unnamed and triple_of(description, "").partition("-")[0] == host.architecture()
