"""Published models, fetched or exported into the user's cache folder on first use."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import platformdirs

from tensorize.support.errors import MissingToolError


def fetched(name: str, repository: str, file: str) -> Path:
    def fetch(path: Path) -> None:
        from huggingface_hub import hf_hub_download

        try:
            shutil.copyfile(hf_hub_download(repository, file), path)
        except Exception as error:  # the client has no one class for its network errors
            raise _unavailable(repository, str(error)) from error

    return _cached(name, ["huggingface_hub"], fetch)


def exported(name: str, repository: str, kind: str) -> Path:
    """`kind` is a function of exports.py."""

    def export(path: Path) -> None:
        done = _run_script("exports.py", kind, repository, str(path))
        if done.returncode:
            raise _unavailable(repository, done.stderr)

    exporter = "optimum-onnx" if kind == "merged_decoder" else "onnxscript"
    return _cached(name, ["torch", "transformers", exporter], export)


def quantized(name: str, source: Callable[[], Path]) -> Path:
    def quantize(path: Path) -> None:
        done = _run_script("quantize.py", str(source()), str(path))
        if done.returncode:
            raise MissingToolError(
                f"ONNX Runtime could not quantise {name}: {_last_line(done.stderr)}. "
                f"Run: {sys.executable} -m pip install --upgrade onnxruntime"
            )

    return _cached(name, ["onnxruntime"], quantize)


def _run_script(script: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", str(Path(__file__).with_name(script)), *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def _cached(name: str, packages: list[str], make: Callable[[Path], None]) -> Path:
    folder = platformdirs.user_cache_path("tensorize") / "models" / name
    path = folder / "model.onnx"
    if path.exists():
        return path
    if missing := [
        package for package in packages if not any(metadata.distributions(name=package))
    ]:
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
    return MissingToolError(
        f"Could not get {repository} from Hugging Face: {_last_line(log)}. Check the network and "
        "try again, or use a model with seeded weights: minilm, resnet50 or mobilenet-v2."
    )


def _last_line(log: str) -> str:
    return log.strip().rpartition("\n")[2].rstrip(".")
