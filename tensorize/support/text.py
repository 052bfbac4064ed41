"""Text as users save and type it, and what to show them where it is something else."""

import json
import os
import re
import unicodedata
from contextlib import suppress
from pathlib import Path

from tensorize.support.errors import TensorizeError

_SHOWN_BYTES = 48


def decoded(content: bytes, errors: str = "strict") -> str:
    """As `json.loads` reads bytes: with or without a byte-order mark, in UTF-8, 16 or 32."""
    return content.decode(json.detect_encoding(content), errors)


def what_it_holds(path: str | Path) -> str:
    """For the message about a file that was refused: sentences, after a space; or nothing."""
    with suppress(OSError):
        if not os.path.exists(path):
            return (
                f" It is a link to {os.readlink(path)}, which does not exist. Fetch that, as with "
                "`dvc pull` or `git annex get`, or correct the link."
            )
        if os.path.isfile(path) and os.path.getsize(path):  # a pipe can be read only once
            with open(path, "rb") as file:
                start = re.sub(rb"[^ -~]+", b" ", file.read(_SHOWN_BYTES)).decode().strip()
            return (
                f" It starts with '{start}'. If that is a Git LFS pointer, run `git lfs pull`; if "
                "a web page, download the file itself; if an archive, unpack it."
            )
    return ""


def check_typed(text: str, where: str) -> None:
    """Refuse quotes, and the signs and invisible marks that pasted text brings."""
    # Normalising them would guess: NFKC turns 2² into 22.
    for x in text:
        if x in "'\"" or (not x.isascii() and unicodedata.category(x)[0] in "PSC"):
            raise TensorizeError(
                f"{where} holds the character {x} (U+{ord(x):04X}, {unicodedata.name(x, 'unnamed')}"
                "). Type it again in plain signs such as -> * - and .., with no quotes but the "
                "shell's own."
            )
