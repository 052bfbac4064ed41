"""A conversation as tokens, by the model's chat template. That is code, so it runs in a sandbox."""

from __future__ import annotations

import json
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tensorize.decoding.vocabulary import Vocabulary
from tensorize.support.errors import TensorizeError

Message = Mapping[str, str]
# These mark the model's own words, which only training needs.
_GENERATION = re.compile(r"({%[-+]?\s*(?:end)?)generation(\s*[-+]?%})")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class Template:
    def __init__(
        self, text: str, special_tokens: Mapping[str, str], vocabulary: Vocabulary
    ) -> None:
        self._text, self._vocabulary = _GENERATION.sub(r"\1with\2", text), vocabulary
        self._environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._environment.filters["tojson"] = _to_json
        self._given = {**special_tokens, "raise_exception": _refuse, "strftime_now": time.strftime}

    def tokens(self, messages: Sequence[Message]) -> list[int]:
        """Up to where the model is to reply. What a message spells stays text, whatever it is."""
        vocabulary, mark = self._vocabulary, secrets.token_hex(16)
        hidden: list[str] = []

        def hide(found: re.Match[str]) -> str:
            hidden.append(found[0])
            return f"{mark}{len(hidden) - 1}{mark}"

        safe = [{key: vocabulary.special.sub(hide, x) for key, x in m.items()} for m in messages]
        text = self._rendered(safe)
        if not hidden:
            return vocabulary.encode(text, is_start=False)
        tokens = []
        for at, part in enumerate(vocabulary.special.split(text)):
            part = re.sub(rf"{mark}(\d+){mark}", lambda found: hidden[int(found[1])], part)
            tokens += vocabulary.encode(part, False) if at % 2 else vocabulary.encode_as_text(part)
        return tokens

    def _rendered(self, messages: Sequence[Message]) -> str:
        try:
            template = self._environment.from_string(self._text)
            return template.render(self._given, messages=messages, add_generation_prompt=True)
        except Exception as error:  # a template may raise anything that Python does
            raise TensorizeError(
                f"The model's chat template failed: {error}. Change the conversation if that is "
                "the cause, or give the text with --prompt."
            ) from None
