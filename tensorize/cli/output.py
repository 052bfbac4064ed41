"""What every command returns, and the stream that it goes to."""

import os
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TextIO

result_stream: ContextVar[TextIO] = ContextVar("result_stream")


@dataclass(frozen=True)
class Result:
    data: Mapping[str, Any]
    text: str
    status: int = 0
    # Its names are escaped already, and the escape sequences in it are its own colours.
    is_styled: bool = False


def text_width() -> int:
    """The width of the terminal that the result goes to; 80 in a pipe."""
    try:
        return max(40, os.get_terminal_size(result_stream.get().fileno()).columns or 80)
    except (OSError, LookupError):
        return 80
