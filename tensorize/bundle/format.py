"""The two files: a bundle, which goes to the GPU machine, and the results that come back.

docs/formats.md describes both. Bundles carry this file.
"""

from __future__ import annotations

import functools
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

BUNDLE_FORMAT, RESULTS_FORMAT, VERSION = "tensorize-bundle", "tensorize-results", 1
MANIFEST, BLOBS = "manifest.json", "blobs/"

Json = dict[str, Any]


class Bundle:
    """The manifest names each array and each file of code by the hash of its bytes."""

    def __init__(self, path: str | Path) -> None:
        self._archive = zipfile.ZipFile(path)
        self.manifest: Json = json.loads(self._archive.read(MANIFEST))
        self.files = functools.lru_cache(maxsize=2)(self._files)

    def array(self, blob: str, dtype: str = "uint8") -> np.ndarray:
        return np.frombuffer(self._archive.read(BLOBS + blob), dtype)

    def _files(self, code: int) -> dict[str, bytes]:
        names = self.manifest["code"][code]["files"]
        return {name: self._archive.read(BLOBS + blob) for name, blob in names.items()}
