"""Text to tokens and back, through the `tokenizers` library."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from tensorize.support.errors import TensorizeError

# So many earlier tokens tell a decoder whether the next one starts a word.
_CONTEXT_TOKENS = 8
# A byte-level vocabulary spells a byte that Latin-1 prints as that, and the others from U+0100 on.
_PRINTED = [x for x in range(256) if chr(x).isprintable() and chr(x) != " "]
_BYTES = {chr(x): x for x in _PRINTED}
_BYTES |= {chr(256 + at): x for at, x in enumerate(sorted({*range(256)} - {*_PRINTED}))}


class Vocabulary:
    def __init__(self, description: bytes, source: str) -> None:
        self._description, self._source = description, source
        self._tokenizer = self._opened()

    def _opened(self) -> Tokenizer:
        try:
            tokenizer = Tokenizer.from_buffer(self._description)
        except Exception as error:  # the library has no class of its own
            start = self._description[:48].decode(errors="replace")
            raise TensorizeError(
                f"The tokenizer.json of {self._source} cannot be read ({error}). It starts with "
                f"{start!r}. Copy it again from where the model came, or upgrade `tokenizers`."
            ) from None
        tokenizer.no_truncation()  # a file keeps the settings of whoever saved it
        tokenizer.no_padding()
        return tokenizer

    def encode(self, text: str, is_start: bool = True) -> list[int]:
        """The start of a sequence gets the tokens that the tokenizer puts there."""
        return self._tokenizer.encode(_checked(text), add_special_tokens=is_start).ids

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens))

    @functools.cached_property
    def special(self) -> re.Pattern[str]:
        """Matches the spelling of any token that steers the model."""
        added = self._tokenizer.get_added_tokens_decoder().values()
        spellings = sorted((x.content for x in added if x.special), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")

    def encode_as_text(self, text: str) -> list[int]:
        """Even what spells a special token."""
        return self._plain.encode(_checked(text), add_special_tokens=False).ids

    @functools.cached_property
    def _plain(self) -> Tokenizer:
        tokenizer = self._opened()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def bytes_of(self, count: int) -> Iterator[bytes]:
        """What each token adds to a text that has begun, for a program that has no tokenizer."""
        start = self.encode_as_text("a")
        begun = self.decode(start)
        texts = self._tokenizer.decode_batch([[*start, token] for token in range(count)])
        for token, text in enumerate(texts):
            text, spelling = text.removeprefix(begun), self._tokenizer.id_to_token(token) or ""
            if "\ufffd" not in text or "\ufffd" in spelling:
                yield text.encode()
            elif byte := re.fullmatch("<0x(..)>", spelling):
                yield bytes.fromhex(byte[1])
            else:
                yield bytes(_BYTES[x] for x in spelling)

    def pieces(self, tokens: Iterable[int], before: Sequence[int]) -> Iterator[str]:
        """A character that takes several tokens comes whole."""
        context = list(before[-_CONTEXT_TOKENS:])
        while self.decode(context).endswith("\ufffd") or self.decode(context).startswith("\ufffd"):
            context.pop(0)
        stream, held = DecodeStream(context, skip_special_tokens=True), []
        for token in tokens:
            held.append(token)
            if piece := stream.step(self._tokenizer, token):
                held.clear()
                yield piece
        if rest := self.decode(held):
            yield rest


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise TensorizeError(
            f"The text is not Unicode at character {error.start + 1}. Give it in UTF-8."
        ) from None
    return text
