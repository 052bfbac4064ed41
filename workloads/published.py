"""Published models, fetched or exported into the user's cache folder on first use."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from tensorize.errors import MissingToolError

_MINILM, _RESNET50 = "Xenova/all-MiniLM-L6-v2", "microsoft/resnet-50"


def minilm() -> Path:
    def fetch(path: Path) -> None:
        from huggingface_hub import hf_hub_download

        try:
            shutil.copyfile(hf_hub_download(_MINILM, "onnx/model.onnx"), path)
        except Exception as error:  # the client has no one class for its network errors
            raise _unavailable(_MINILM, str(error)) from error

    return _cached("minilm-published", ["huggingface_hub"], fetch)


def resnet50() -> Path:
    def export(path: Path) -> None:
        # In a process of its own, so that PyTorch's memory and threads go when it is done.
        command = [sys.executable, "-P", __file__, str(path)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise _unavailable(_RESNET50, done.stderr)

    return _cached("resnet50-published", ["torch", "transformers", "onnxscript"], export)


def _cached(name: str, packages: list[str], make: Callable[[Path], None]) -> Path:
    folder = platformdirs.user_cache_path("tensorize") / "models" / name
    path = folder / "model.onnx"
    if path.exists():
        return path
    if missing := [package for package in packages if not importlib.util.find_spec(package)]:
        raise MissingToolError(
            f"The first use of {name} needs {', '.join(missing)}. "
            f"Run: {sys.executable} -m pip install {' '.join(missing)}"
        )
    print(f"Getting {name} into {folder}", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        make(Path(scratch, path.name))
        # The model goes last: once it is there, so is its external data.
        for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == path.name):
            os.replace(file, folder / file.name)
    return path


def _unavailable(repository: str, log: str) -> MissingToolError:
    cause = log.strip().rpartition("\n")[2].rstrip(".")
    return MissingToolError(
        f"Could not get {repository} from Hugging Face: {cause}. Check the network and try "
        "again, or use the catalog's model with seeded weights, whose name lacks -published."
    )


def _export_resnet50(path: str) -> None:
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(_RESNET50).eval()
    example = (torch.zeros(1, 3, 224, 224),)
    names = {"input_names": ["pixel_values"], "output_names": ["logits"]}
    torch.onnx.export(model, example, path, external_data=True, verbose=False, **names)


if __name__ == "__main__":
    _export_resnet50(sys.argv[1])
