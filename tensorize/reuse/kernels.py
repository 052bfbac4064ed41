"""Built kernels in the user's cache folder, for a model that has changed in part."""

import functools
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tensorize.reuse import fingerprints
from tensorize.reuse.folder import Folder
from tensorize.runtime.archive import DAMAGE
from tensorize.support.errors import TensorizeError
from tensorize.support.files import replacing
from tensorize.support.remembered import Files, kept_by

KERNELS = Folder("kernels", 512 << 20, 5000)


@contextmanager
def reusing_kernels(compiler: Any) -> Iterator[None]:
    """`compiler` is its fingerprint."""
    release, tools = fingerprints.digest(compiler), functools.cache(fingerprints.of_tools)

    def keeper(platform: str, source: str, make: Callable[[], Files]) -> Files:
        name = fingerprints.digest(release, tools(platform), source)
        path = KERNELS.path / f"{name}.zip"
        with suppress(OSError, *DAMAGE), zipfile.ZipFile(path) as archive:
            files = {x: archive.read(x) for x in archive.namelist()}
            # No checksum covers a ZIP file's directory.
            if archive.comment == _listing(files):
                path.touch()
                return files
        made = make()
        with suppress(OSError, TensorizeError):
            KERNELS.make()
            with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
                archive.comment = _listing(made)
                for member, content in made.items():
                    archive.writestr(member, content)
        return made

    with kept_by(keeper):
        yield
    with suppress(OSError):
        KERNELS.trim()


def _listing(files: Files) -> bytes:
    return repr(list(files)).encode()
