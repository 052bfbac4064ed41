"""One text that a model is continuing, with the cache that holds it."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from tensorize.decoding.sampling import Sampler, check_count
from tensorize.decoding.vocabulary import Vocabulary
from tensorize.frontend.folder import LENGTH, LOGITS, POSITION, TOKENS
from tensorize.runtime.model import Model
from tensorize.support.errors import TensorizeError

# A long prompt goes in pieces, so that the memory between kernels stays small.
PIECE_TOKENS = 512
# Beyond so many, the cache is moved to a larger place.
RESERVED_TOKENS = 8192
Prompt = str | Iterable[int]


def expected_sizes() -> dict[str, int]:
    return {LENGTH: PIECE_TOKENS, POSITION: RESERVED_TOKENS}


class Sequence:
    """A call that fails leaves it as it was."""

    def __init__(
        self, model: Model, vocabulary: Vocabulary, context: int, stops: Collection[int]
    ) -> None:
        expected = {name: min(size, context) for name, size in expected_sizes().items()}
        self._model, self._vocabulary = model.fork(expected), vocabulary
        self._context, self._stops, self._feeding = context, stops, threading.Lock()
        self._size = model.inputs[0].index_limit or model.outputs[0].shape[0]
        # The last token that was generated is not in the cache until more is asked for.
        self._tokens: list[int] = []
        self._cached = 0

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(self._tokens)

    @property
    def executed(self) -> dict[str, int] | None:
        """How often each instruction ran in the last `feed`, under an emulator."""
        return self._model.executed

    def feed(self, tokens: Iterable[int]) -> np.ndarray:
        """Append token ids, and give the logits that follow the last."""
        with self._feeding:
            return self._run(self._checked(tokens))

    def rewind(self, length: int) -> None:
        """Keep only so many tokens."""
        check_count("The length", length, 0)
        with self._feeding:
            if length > len(self._tokens):
                raise TensorizeError(
                    f"The sequence has {len(self._tokens):,} tokens, so it cannot keep {length:,}."
                )
            del self._tokens[length:]
            self._cached = min(self._cached, length)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
    ) -> Generation:
        """Append text or token ids, and stream what follows. `stop_tokens` replace the model's."""
        check_count("--max-tokens", max_tokens, 0)
        sampler = Sampler(temperature, top_k, top_p, seed)
        if isinstance(prompt, str):
            prompt = self._vocabulary.encode(prompt, is_start=not self._tokens)
        stops = self._stops if stop_tokens is None else self._ids(stop_tokens)
        return Generation(self, self._checked(prompt), sampler, max_tokens, frozenset(stops))

    def _run(self, new: list[int]) -> np.ndarray:
        waiting = np.array([self._tokens[self._cached :] + new], np.int64)
        for at in range(0, waiting.size, PIECE_TOKENS):
            piece, position = waiting[:, at : at + PIECE_TOKENS], np.array(self._cached + at)
            logits = self._model.run({TOKENS: piece, POSITION: position})[LOGITS]
        self._tokens += new
        self._cached = len(self._tokens)
        return logits

    def _checked(self, tokens: Any) -> list[int]:
        ids, held = self._ids(tokens), len(self._tokens)
        if not ids and self._cached == held:
            raise TensorizeError("The prompt is empty. Give at least one token.")
        if held + len(ids) > self._context:
            raise TensorizeError(
                f"The prompt has {len(ids):,} tokens{f', after {held:,} others' * (held > 0)}, and "
                f"the context holds {self._context:,}. Shorten it, start a new sequence, or raise "
                "--context if the model allows more."
            )
        return ids

    def _ids(self, tokens: Any) -> list[int]:
        tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
            raise TensorizeError(
                f"Tokens are a list of ids, and this is a {type(tokens).__name__}. "
                "`decoder.encode` makes them of text."
            )
        ids = list(tokens)
        for token in ids:
            is_whole = type(token) is int or isinstance(token, np.integer)
            if not (is_whole and 0 <= token < self._size):
                raise TensorizeError(
                    f"The token {token!r:.40} is out of range: the model's vocabulary has the "
                    f"whole numbers from 0 to {self._size - 1}. Give a flat list of those."
                )
        return list(map(int, ids))


class Generation(Iterator[str]):
    """Pieces of text, computed as they are asked for."""

    def __init__(
        self,
        sequence: Sequence,
        prompt: list[int],
        sampler: Sampler,
        most: int | None,
        stops: Collection[int],
    ) -> None:
        self.prompt_tokens, self.text = len(prompt), ""
        # Without the one that stopped it.
        self.tokens: list[int] = []
        # Once it has ended: "stop_token", "max_tokens" or "context".
        self.stopped_by: str | None = None
        # Of the prompt, and then of each step.
        self._seconds: list[float] = []
        chosen = self._chosen(sequence, prompt, sampler, most, stops)
        self._pieces = sequence._vocabulary.pieces(chosen, [*sequence.tokens, *prompt])

    def __next__(self) -> str:
        self.text += (piece := next(self._pieces))
        return piece

    @property
    def prompt_tokens_per_s(self) -> float | None:
        return self.prompt_tokens / self._seconds[0] if self._seconds else None

    @property
    def tokens_per_s(self) -> float | None:
        """Of the steps after the first token, which comes with the prompt."""
        return len(steps) / sum(steps) if (steps := self._seconds[1:]) else None

    def _chosen(
        self,
        sequence: Sequence,
        new: list[int],
        sampler: Sampler,
        most: int | None,
        stops: Collection[int],
    ) -> Iterator[int]:
        while not self.stopped_by:
            started = time.perf_counter()
            token, new = sampler(sequence.feed(new)), []
            self._seconds.append(time.perf_counter() - started)
            if most == 0 or token in stops:
                self.stopped_by = "stop_token" if most != 0 else "max_tokens"
                return
            self.tokens.append(token)
            is_full = len(sequence._tokens) == sequence._context
            sequence._tokens += [] if is_full else [token]
            if is_full or len(self.tokens) == most:
                self.stopped_by = "max_tokens" if len(self.tokens) == most else "context"
            yield token
