"""The errors that users can cause. Each message names the cause and the fix."""

import difflib
import re
from collections.abc import Iterable


class TensorizeError(Exception):
    """Bad input or usage."""

    exit_status = 2


class MissingToolError(TensorizeError):
    """A tool or a device is missing."""

    exit_status = 3


class MismatchError(TensorizeError):
    """What was checked is wrong."""

    exit_status = 1


class UnboundError(TensorizeError):
    """A size must be given with --shape."""


class NotEmulatedError(TensorizeError):
    """The emulator has no semantics for an instruction."""


def did_you_mean(name: str, known: Iterable[str], least_likeness: float = 0.6) -> str:
    """A sentence that offers the nearest known name, after a space; or nothing."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower_case, 1, least_likeness)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""


def cause_of(error: BaseException) -> str:
    """The first sentence or two of another library's error, without TVM's and ONNX's prefixes."""
    first = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
    prefixes = r"^(error: |Check failed: .*? is false: )+|\[\w+Error\] "
    return re.sub(prefixes, "", first).rstrip(". ")[:300]
