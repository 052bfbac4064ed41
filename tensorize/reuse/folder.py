"""A part of the user's cache folder that holds the most recently used files."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs


class Folder(NamedTuple):
    name: str
    most_bytes: int
    most_files: int

    @property
    def path(self) -> Path:
        return platformdirs.user_cache_path("tensorize") / self.name

    def make(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)  # it holds the user's weights and code

    def trim(self) -> None:
        """Drop the longest unused. A process that is reading one keeps it until it is done."""
        files = []
        for entry in os.scandir(self.path):
            with suppress(FileNotFoundError):
                status = entry.stat()
                used = max(status.st_atime_ns, status.st_mtime_ns)
                files.append((used, status.st_size, entry.path))
        kept = 0
        for count, (_, size, path) in enumerate(sorted(files, reverse=True), 1):
            kept += size
            if kept > self.most_bytes or count > self.most_files:
                Path(path).unlink(missing_ok=True)
