"""Verify and time a language model, beside ONNX Runtime on the file that it came from."""

from __future__ import annotations

import importlib.util
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorize.decoding.decoder import Decoder
from tensorize.decoding.sequence import PIECE_TOKENS
from tensorize.frontend.folder import LOGITS, POSITION, TOKENS, Folder
from tensorize.graph.policy import Policy
from tensorize.measure.benchmark import OURS, Race, require_hardware
from tensorize.measure.peers import first_line, install_command, onnxruntime_session
from tensorize.measure.timing import interleave
from tensorize.support.errors import MissingToolError, TensorizeError

if TYPE_CHECKING:
    from tensorize.measure.verification import Verification

_TEXT = (
    "The river leaves the mountains through a narrow gorge, and then slows as it crosses the "
    "plain. Farmers along its banks grow wheat and barley, and the towns that buy their harvest "
    "were founded where the water was shallow enough to cross. In spring, when the snow melts, "
)
# The tokens of a prompt, of steps, and of a later turn with its steps.
TURNS = (23, 1, 1, 1, 9, 1, 2)
# A tolerance above the first is for a rounding that every layer repeats, and grows by the second.
LARGEST_STEADY, DRIFT = 1e-3, 3
# Against float weights, 4 bits move logits so many times as far as bytes may.
FOUR_BITS_DRIFT = 4
PROMPT_TOKENS, SECONDS_EACH = (64, 1024), 1.0


class Reference:
    """The model as its file declares it, with its cache passed in and out."""

    def __init__(self, folder: Folder, model: Any = None, **options: Any) -> None:
        """`model` stands in for the folder's. The options are for the session."""
        from tensorize.frontend.onnx.files import portable, read_model
        from tensorize.frontend.onnx.inputs import declared_inputs

        if not importlib.util.find_spec("onnxruntime"):
            raise MissingToolError(
                f"Its reference is not installed. Run: {install_command('onnxruntime')}"
            )
        self._declared, self._roles = declared_inputs(read_model(folder.model).graph), folder.roles
        with _explained(folder):
            self._session = onnxruntime_session(model or portable(folder.model), **options)
        tokens, self._folder = self._declared[self._roles[TOKENS]].shape, folder
        self.length, given = 0, {*self._roles.values(), "use_cache_branch"}
        self.cache = self._empty = {
            name: np.zeros(folder.empty_cache(name, ty.shape, ty.dtype, tokens)[0], ty.dtype)
            for name, ty in self._declared.items()
            if name not in given
        }
        # Exporters list the caches that go in and those that come out in one order.
        others = [x.name for x in self._session.get_outputs() if x.name != self._roles[LOGITS]]
        presents = [x for x in others if x.startswith("present")] or others
        self._outputs = [self._roles[LOGITS], *presents[: len(self.cache)]]

    def start_again(self) -> None:
        self.cache, self.length = self._empty, 0

    def after(self, tokens: Sequence[int]) -> list[np.ndarray]:
        """Each token's logits, and then the caches. It keeps nothing."""
        end = self.length + len(tokens)
        known = {
            self._roles[TOKENS]: [tokens],
            self._roles["attention_mask"]: np.ones((1, end)),
            self._roles["position_ids"]: [np.arange(self.length, end)],
            "use_cache_branch": [self.length > 0],
        }
        inputs = {
            x: np.asarray(known[x], ty.dtype) for x, ty in self._declared.items() if x in known
        }
        with _explained(self._folder):
            return list(self._session.run(self._outputs, inputs | self.cache))

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        logits, *caches = self.after(tokens)
        self.cache = dict(zip(self.cache, caches, strict=True))
        self.length += len(tokens)
        return logits[0, -1].astype("float32")


@contextmanager
def _explained(folder: Folder) -> Iterator[None]:
    try:
        yield
    except TensorizeError:
        raise
    except Exception as error:  # its errors share no narrower base
        raise MissingToolError(
            f"onnxruntime cannot run {folder.model} ({first_line(error)}). Upgrade it."
        ) from error


def sample_tokens(decoder: Decoder, count: int) -> list[int]:
    """Of a plain text, on which a model behaves as it does in use."""
    size = decoder.model.inputs[0].index_limit or decoder.model.outputs[0].shape[0]
    tokens = decoder.encode(_TEXT)
    return (np.resize(tokens if len(set(tokens)) > 4 else np.arange(size), count) % size).tolist()


def both_logits(
    decoder: Decoder, reference: Reference, tokens: Sequence[int] | None = None
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Ours and the reference's, after each turn. Given tokens are the prompt."""
    turns = [len(tokens), *TURNS[1:]] if tokens else list(TURNS)
    turns[0] = turns[0] if tokens else min(turns[0], max(1, decoder.context // 2))
    every = [*(tokens or ()), *sample_tokens(decoder, sum(turns))]
    sequence, ours, theirs = decoder.start(), {}, {}
    for number, count in enumerate(turns):
        if number and reference.length + count > decoder.context:
            break
        new = every[reference.length :][:count]
        name = f"the logits after {reference.length + count} tokens"
        ours[name], theirs[name] = sequence.feed(new), reference.feed(new)
    return ours, theirs


def verify_decoder(
    folder: Folder,
    opened: Callable[[Policy], Decoder],
    policy: Policy,
    inputs: Mapping[str, np.ndarray] | None,
    tolerance: float | None,
) -> Verification:
    """Through a prompt, steps and a later turn.

    Roundings to bytes that fall the other way add up over the layers, and could hide a small fault.
    So a file that asks for them is also compared, far more closely, without them on both sides.
    """
    from tensorize.frontend.load import load_workload
    from tensorize.measure import rounding
    from tensorize.measure.compare import allowed_types, compare, default_tolerance
    from tensorize.measure.reference import whole_model
    from tensorize.measure.verification import Verification, largest_error

    if inputs is not None and inputs.keys() != {TOKENS}:
        raise TensorizeError(f"A language model's only input is its prompt. Give it as '{TOKENS}'.")
    prompt = None if inputs is None else inputs[TOKENS].reshape(-1).tolist()
    decoder, workload = opened(policy), replace(load_workload(folder), onnx_model=folder.model)
    workload, rest, notes = rounding.as_rounded(workload, policy)
    if tolerance is None:
        tolerance = default_tolerance(workload, rest.coarsest)
        tolerance *= DRIFT if tolerance > LARGEST_STEADY else 1
    model = None if isinstance(workload.onnx_model, Path) else workload.onnx_model
    found = compare(
        *both_logits(decoder, Reference(folder, model, as_written=True), prompt), tolerance
    )
    failures = [x.detail for x in found if not x.ok]
    if allowed_types(workload) and policy == Policy() and (whole := whole_model(workload)):
        exact = Reference(folder, rounding.without_accuracy_levels(whole), as_written=True)
        closer = default_tolerance(replace(workload, weights=()), policy.precision)
        plain = compare(*both_logits(opened(Policy(keep_precision=("*",))), exact, prompt), closer)
        failures += [f"With no activations rounded, {x.detail}" for x in plain if not x.ok]
        notes.append(
            "The file lets activations be rounded. With that turned off on both sides, the largest "
            f"error is {largest_error(plain):.2g}, and the tolerance {closer:g}."
        )
    evidence, error = decoder.model.evidence, largest_error(found)
    said = (*failures[:2], *notes)
    return Verification(
        workload.name, not failures, evidence, "onnxruntime", error, tolerance, said
    )


def races(
    decoder: Decoder, folder: Folder | None, policy: Policy
) -> Iterator[tuple[str, Race, dict[str, np.ndarray]]]:
    """A prompt and a step at each length, each with the model's inputs for its last piece.

    With a folder, against ONNX Runtime, once the logits of the two are seen to agree.
    """
    require_hardware(decoder.model)
    peer = Reference(folder, threads=decoder.model.threads) if folder else None
    if peer and (faults := _disagreements(decoder, peer, policy)):
        yield "the logits", Race(decoder.model.threads, [], faults), {}
        return
    for length in dict.fromkeys(min(n, max(1, decoder.context - 1)) for n in PROMPT_TOKENS):
        tokens, sequence = sample_tokens(decoder, length + 1), decoder.start()
        if peer:
            peer.start_again()
        phases = {f"a prompt of {length}": (0, length), f"a step after {length}": (length, 1)}
        for name, (start, count) in phases.items():
            new = tokens[start : start + count]

            def ours(start: int = start, new: list[int] = new, own: Any = sequence) -> None:
                own.rewind(start)
                own.feed(new)

            engines: dict[str, Any] = {OURS: ours}
            if peer:
                engines["onnxruntime"] = lambda new=new: peer.after(new)
            timings = interleave(engines, SECONDS_EACH)
            results = [
                {
                    "engine": engine,
                    "version": metadata.version(engine),
                    "precision": policy.coarsest if engine == OURS else "keep",
                    "median_ms": 1e3 * statistics.median(samples),
                    "min_ms": 1e3 * min(samples),
                    "samples": len(samples),
                    "tokens_per_s": count / statistics.median(samples),
                }
                for engine, samples in timings.samples.items()
            ]
            piece = new[-PIECE_TOKENS:]
            inputs = {TOKENS: np.array([piece]), POSITION: np.array(start + count - len(piece))}
            yield name, Race(decoder.model.threads, results, [], timings.quiet), inputs
            if peer:
                peer.feed(new)


def _disagreements(decoder: Decoder, peer: Reference, policy: Policy) -> list[str]:
    from tensorize.measure.compare import compare
    from tensorize.measure.nodes import MOST_DRIFT

    tolerance = MOST_DRIFT * (FOUR_BITS_DRIFT if policy.weights == "int4" else 1)
    found = compare(*both_logits(decoder, peer), tolerance)
    return [f"{x.detail} as in onnxruntime" for x in found if not x.ok][:2]
