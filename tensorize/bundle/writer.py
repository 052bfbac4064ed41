"""Write a bundle: a ZIP file of data, which Python can also run, since it holds the runner."""

from __future__ import annotations

import hashlib
import json
import zipfile
from collections.abc import Mapping, Sequence
from importlib import metadata, resources
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from tensorize.bundle.format import BLOBS, BUNDLE_FORMAT, MANIFEST, VERSION, Json
from tensorize.kernels.kernel import Config
from tensorize.measure.scales import scales_of
from tensorize.rules.chip import Chip
from tensorize.runtime.artifact import Artifact
from tensorize.runtime.steps import Step

CARRIED = (
    *("support/errors", "support/files", "report/text", "runtime/parent", "runtime/contexts"),
    *(f"runtime/gpu/{name}" for name in ("context", "streams", "blocks", "plan", "timing")),
    *(f"runtime/cuda/{name}" for name in ("driver", "tensor_maps", "context", "cublas")),
    *(f"runtime/hip/{name}" for name in ("driver", "context")),
    *(f"runtime/opencl/{name}" for name in ("driver", "devices", "context")),
    *(f"bundle/{name}" for name in ("format", "checks", "pytorch", "devices")),
    *(f"bundle/{name}" for name in ("worker", "summary", "progress", "runner")),
)
# Python finds the bundle's own few modules first. Only the whole package has the emulator.
MAIN = """import importlib.util
import sys

if sys.version_info < (3, 11) or not importlib.util.find_spec("numpy"):
    sys.stderr.write("error: This bundle needs Python 3.11 or newer, with NumPy. Install them.\\n")
    sys.exit(3)

from importlib import metadata

installed = [x.version for x in metadata.distributions(name="tensorize")]
if "--emulate" in sys.argv and installed[:1] == [{release!r}]:
    del sys.path[0]

from tensorize.bundle.runner import main

sys.exit(main(sys.argv[0], sys.argv[1:]))
"""


def limits_for(
    values: np.ndarray, of_scale: float, relative: float = 0, absolute: float = 0
) -> Json:
    """The runner has one pair of limits for an output, so all its rows get the least scale."""
    least = float(scales_of(values).min(initial=np.finfo("float32").max, where=np.isfinite(values)))
    return {"rtol": relative + of_scale, "atol": absolute + of_scale * least}


class Writer:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._blobs = archive, set[str]()
        self._code: list[Json] = []
        self.cases: list[Json] = []

    def blob(self, content: bytes | np.ndarray) -> str:
        data = content if isinstance(content, bytes) else content.tobytes()
        name = hashlib.sha256(data).hexdigest()[:24]
        if name not in self._blobs:
            self._archive.writestr(BLOBS + name, data)
            self._blobs.add(name)
        return name

    def code(self, facts: Mapping[str, Any], files: Mapping[str, bytes]) -> int:
        self._code.append({"facts": facts, "files": {n: self.blob(x) for n, x in files.items()}})
        return len(self._code) - 1

    def variant(
        self,
        code: int,
        steps: Sequence[Step],
        weights: np.ndarray,
        arena_bytes: int,
        config: Config | None = None,
        features: Sequence[float] = (),
    ) -> Json:
        plan = {"steps": steps, "weights": self.blob(weights), "arena_bytes": arena_bytes}
        return {"code": code, **plan, "config": config and dict(config), "features": list(features)}

    def whole(self, artifact: Artifact) -> Json:
        """The variant that runs an artifact's plan."""
        plan = artifact.plan
        code = self.code(plan.facts, artifact.files)
        return self.variant(code, plan.steps, artifact.weights, plan.arena_bytes)

    def output(
        self,
        dtype: str,
        nbytes: int,
        written: int,
        positions: np.ndarray,
        values: np.ndarray,
        *,
        relative: float = 0,
        of_scale: float = 0,
        absolute: float = 0,
    ) -> Json:
        """An output of which `written` elements are set, with the values at some positions."""
        values = values.astype("float64")
        return {
            "dtype": dtype,
            "nbytes": nbytes,
            "written": written,
            "positions": self.blob(positions.astype("int64")),
            "values": self.blob(values),
            **limits_for(values, of_scale, relative, absolute),
        }

    def case(
        self,
        name: str,
        reference: str,
        inputs: Sequence[np.ndarray],
        outputs: Sequence[Json],
        variants: Sequence[Json],
        **more: Any,
    ) -> None:
        usual = {"timed": False, "macs": 0, "key": None, "gemm": None, "instruction": None}
        tensors = {"inputs": [self.blob(x) for x in inputs], "outputs": outputs}
        self.cases.append(
            {"name": name, "reference": reference, **usual, **more, **tensors, "variants": variants}
        )

    def finish(self, chip: Chip, executor: str) -> None:
        manifest = {
            "format": BUNDLE_FORMAT,
            "version": VERSION,
            "release": metadata.version("tensorize"),
            "target": chip.name,
            "chip": chip.identity,
            "executor": executor,
            "code": self._code,
            "cases": self.cases,
        }
        self._archive.writestr(MANIFEST, json.dumps(manifest))
        self._archive.writestr("__main__.py", MAIN.format(release=manifest["release"]))
        for folder in sorted({x for module in CARRIED for x in PurePosixPath(module).parents}):
            self._archive.writestr(str("tensorize" / folder / "__init__.py"), "")
        for module in CARRIED:
            text = resources.files("tensorize").joinpath(f"{module}.py").read_bytes()
            self._archive.writestr(f"tensorize/{module}.py", text)
