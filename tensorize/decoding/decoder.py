"""A compiled language model, with its tokenizer and its chat template."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorize.decoding.sampling import check_count
from tensorize.decoding.sequence import Generation, Prompt, Sequence
from tensorize.decoding.vocabulary import Vocabulary
from tensorize.frontend.folder import DESCRIPTION, POSITION, TOKENIZER
from tensorize.runtime.model import Model, artifact_of
from tensorize.support.errors import TensorizeError


def is_decoder(model: Model) -> bool:
    return DESCRIPTION in artifact_of(model).files


class Decoder:
    """Its sequences share its weights, and each may be used from a thread of its own."""

    def __init__(self, model: Model, name: str, context: int | None = None) -> None:
        check_count("--context", context, 1)
        artifact = artifact_of(model)
        assert artifact.plan.flow
        self.model, self._name = model, name
        self._description = json.loads(artifact.files[DESCRIPTION])
        self._vocabulary = Vocabulary(artifact.files[TOKENIZER], name)
        most = next(x.high + 1 for x in artifact.plan.flow.symbols if x.name == POSITION)
        if context and context > most:
            raise TensorizeError(
                f"--context is {context:,}, and {name} takes at most {most:,} tokens. Lower it."
            )
        self.context = int(context or most)
        self.stop_tokens: tuple[int, ...] = tuple(self._description["stop_tokens"])

    def encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text)

    def decode(self, tokens: Iterable[int]) -> str:
        return self._vocabulary.decode(list(map(int, tokens)))

    def start(self) -> Sequence:
        return Sequence(self.model, self._vocabulary, self.context, self.stop_tokens)

    def generate(self, prompt: Prompt, **options: Any) -> Generation:
        """In a new sequence. The options are those of `Sequence.generate`."""
        return self.start().generate(prompt, **options)

    def chat(self, system: str | None = None) -> Chat:
        from tensorize.decoding.template import Template  # Jinja takes a while to load

        if not isinstance(text := self._description["chat_template"], str):
            raise TensorizeError(
                f"{self._name} has no chat template, in chat_template.jinja or in "
                "tokenizer_config.json. Add that file, or give a text to continue with --prompt."
            )
        template = Template(text, self._description["special_tokens"], self._vocabulary)
        return Chat(self.start(), template, system)

    def save(self, path: str | Path) -> None:
        self.model.save(path)


class Chat:
    """Each turn computes only the tokens that the cache does not hold already."""

    def __init__(self, sequence: Sequence, template: Any, system: str | None) -> None:
        self.sequence, self._template = sequence, template
        self._earlier = [] if system is None else [_message("system", system)]
        self._last: Generation | None = None

    @property
    def messages(self) -> list[dict[str, str]]:
        return self._earlier + ([_message("assistant", self._last.text)] if self._last else [])

    def reply(self, text: str, **options: Any) -> Generation:
        """The options are those of `Sequence.generate`."""
        messages, held = [*self.messages, _message("user", text)], self.sequence.tokens
        tokens = self._template.tokens(messages)
        pairs = zip(held, tokens[:-1], strict=False)
        common = next(
            (at for at, (a, b) in enumerate(pairs) if a != b), min(len(held), len(tokens) - 1)
        )
        self.sequence.rewind(max(common, 0))
        self._last = self.sequence.generate(tokens[common:], **options)
        self._earlier = messages
        return self._last


def _message(role: str, text: str) -> dict[str, str]:
    if not isinstance(text, str):
        raise TensorizeError(f"A message is text, and this is a {type(text).__name__}.")
    return {"role": role, "content": text}
