"""A language model's folder, as ONNX Runtime's builder or Optimum writes it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorize.support import notes
from tensorize.support.errors import TensorizeError
from tensorize.support.text import decoded, what_it_holds

# The workload's inputs, the size that varies, and its output.
TOKENS, POSITION, LENGTH, LOGITS = "input_ids", "position", "sequence_length", "logits"
# The files that its artifact carries.
TOKENIZER, DESCRIPTION = "tokenizer.json", "decoder.json"
# Its entry, in an artifact that also holds the model as its file declares it.
DECODER_ENTRY = "decoder"
_CONFIGS = ("genai_config.json", "config.json")
_USUAL_MODELS = ("model.onnx", "decoder_model_merged.onnx", "onnx/model.onnx")
_ROLES = ("input_ids", "attention_mask", "position_ids", "logits")
_CONTEXTS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len")
_AGAIN = "Export the model again, or copy that file from where the model came."


@dataclass(frozen=True)
class Folder:
    path: Path
    model: Path
    # The model's names for its tokens, its mask, its positions and its logits.
    roles: Mapping[str, str]
    # These two are None where the configuration does not say.
    context: int | None
    head_size: int | None
    attachments: Mapping[str, bytes]
    read: tuple[Path, ...]

    def note_files(self) -> None:
        for path in self.read:
            notes.reading(path)

    def empty_cache(
        self, name: str, declared: Sequence[Any] | None, dtype: str, tokens: Sequence[Any] | None
    ) -> tuple[tuple[int, ...], int]:
        """The shape of an input with no tokens in it, and the axis along which it grows."""
        batch = tokens[0] if tokens else None
        shape = [1 if n == batch and isinstance(n, str) else n for n in declared or ()]
        if shape and not isinstance(shape[-1], int) and self.head_size:
            shape[-1] = self.head_size
        open_axes = [at for at, n in enumerate(shape) if not isinstance(n, int)]
        if len(open_axes) != 1 or "float" not in dtype:
            raise TensorizeError(
                f"{self.model} cannot run as a decoder: its input '{name}', "
                f"{dtype}{list(declared or ())}, is no tokens, mask, positions or cache. Export a "
                "model that takes only text, or compile the file itself as an ordinary model."
            )
        shape[open_axes[0]] = 0
        return tuple(shape), open_axes[0]


def as_folder(workload: Any) -> Folder | None:
    """None for what is no folder, or one with no sign of a language model."""
    if isinstance(workload, Folder):
        return workload
    if not isinstance(workload, str | os.PathLike):
        return None
    path = user_path(workload)
    signs = (*_CONFIGS, TOKENIZER) if os.fspath(workload) else ()
    return read_folder(path) if any(os.path.lexists(path / x) for x in signs) else None


def user_path(name: str | os.PathLike[str]) -> Path:
    return Path(name if os.path.lexists(name) else os.path.expanduser(os.fsdecode(name)))


def read_folder(path: Path) -> Folder:
    """`path` is the folder, or an ONNX file in it or in its `onnx` folder."""
    if not os.path.exists(path):
        raise TensorizeError(f"{path} does not exist.{what_it_holds(path) or ' Check the path.'}")
    named = None if path.is_dir() else path
    if named:
        is_below = named.parent.name == "onnx" and not (named.parent / TOKENIZER).exists()
        path = named.parent.parent if is_below else named.parent
    files = _Files(path)
    if not any(os.path.lexists(path / x) for x in _CONFIGS):
        raise TensorizeError(f"{path} has no {' or '.join(_CONFIGS)}. {_AGAIN}")
    genai = files.settings(_CONFIGS[0]).part("model")
    config, decoder = files.settings(_CONFIGS[1]), genai.part("decoder")
    config = config.part("text_config") if config.get("text_config", dict) else config
    model = named or _model_in(path, decoder.get("filename", str))
    ends = decoder.part("inputs"), decoder.part("outputs")
    roles = {x: ends[0].get(x, str) or ends[1].get(x, str) or x for x in _ROLES}
    lengths = (source.get(key, int) for source in (genai, config) for key in _CONTEXTS)
    context = next((n for n in lengths if n and n > 0), None)
    stops = [
        x.get("eos_token_id", int, list)
        for x in (genai, files.settings("generation_config.json"), config)
    ]
    description = {
        "context": context,
        "stop_tokens": sorted(
            {n for x in stops for n in (x if isinstance(x, list) else [x]) if type(n) is int}
        ),
        **_chat_settings(files),
    }
    attachments = {TOKENIZER: files.tokenizer(), DESCRIPTION: json.dumps(description).encode()}
    head_size = decoder.get("head_size", int) or config.get("head_dim", int)
    return Folder(path, model, roles, context, head_size, attachments, tuple(files.read))


def _model_in(folder: Path, stated: str | None) -> Path:
    if stated:
        if os.path.isabs(stated) or ".." in Path(stated).parts:
            raise TensorizeError(f"{folder / _CONFIGS[0]} names {stated}, outside it. {_AGAIN}")
        if not os.path.lexists(folder / stated):
            raise TensorizeError(f"{folder} has no {stated}, which {_CONFIGS[0]} names. {_AGAIN}")
        return folder / stated
    usual = [folder / x for x in _USUAL_MODELS if os.path.lexists(folder / x)]
    every = sorted(folder.glob("*.onnx")) + sorted(folder.glob("onnx/*.onnx"))
    found = usual[:1] or [x for x in every if not x.name.startswith(".")]
    if not found:
        raise TensorizeError(
            f"{folder} has no {_USUAL_MODELS[0]}, nor another ONNX file. Export the model with "
            "`optimum-cli export onnx`, or with onnxruntime-genai's builder."
        )
    if found[1:]:
        raise TensorizeError(f"{folder} has several ONNX files. Name one, such as {found[0]}.")
    return found[0]


def _chat_settings(files: _Files) -> dict[str, Any]:
    settings = files.settings("tokenizer_config.json")
    template = files.text("chat_template.jinja") or settings.get("chat_template", str, list)
    template = template or files.settings("chat_template.json").get("chat_template", str)
    if isinstance(template, list):
        named = (x for x in template if isinstance(x, dict) and x.get("name") == "default")
        template = next((x.get("template") for x in named), None)
    known = {**files.settings("special_tokens_map.json").values, **settings.values}
    spelled = {key: x.get("content") if isinstance(x, dict) else x for key, x in known.items()}
    special = {
        key: x for key, x in spelled.items() if key.endswith("_token") and isinstance(x, str)
    }
    return {"chat_template": template, "special_tokens": special}


@dataclass(frozen=True)
class _Settings:
    path: Path
    values: Mapping[str, Any]

    def get(self, key: str, *kinds: type) -> Any:
        if (value := self.values.get(key)) is not None and type(value) not in kinds:
            raise TensorizeError(f"{self.path} gives {key} as {value!r:.60}. {_AGAIN}")
        return value

    def part(self, key: str) -> _Settings:
        return _Settings(self.path, self.get(key, dict) or {})


class _Files:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.read: list[Path] = []

    def text(self, name: str) -> str | None:
        if not os.path.lexists(path := self.folder / name):
            return None
        self.read.append(path)
        try:
            if path.exists() and not path.is_file():  # opening a pipe would wait for ever
                raise OSError(0, "it is no regular file")
            return decoded(path.read_bytes())
        except (OSError, UnicodeError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is not Unicode text"
            raise TensorizeError(f"{path} cannot be read: {why}.{what_it_holds(path)}") from None

    def settings(self, name: str) -> _Settings:
        path, text = self.folder / name, self.text(name)
        try:
            if not isinstance(values := json.loads("{}" if text is None else text), dict):
                raise ValueError("it holds no object")
        except (ValueError, RecursionError) as error:
            raise TensorizeError(
                f"{path} is not the JSON that it should be ({error}).{what_it_holds(path)} {_AGAIN}"
            ) from None
        return _Settings(path, values)

    def tokenizer(self) -> bytes:
        if (text := self.text(TOKENIZER)) is None:
            raise TensorizeError(f"{self.folder} has no {TOKENIZER}. {_AGAIN}")
        return text.encode()
