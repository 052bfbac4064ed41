"""Which files a model may name as its external data.

A model comes from a stranger, and so may the links beside it. They must not bring a private file
into an artifact. But version control and model caches keep large files in a store, behind links.
"""

import functools
import hashlib
import os
import re
from pathlib import Path

from tensorize.support.notes import Stamp, stamp

# The stores of DVC and of git-annex, from the root of their repository.
_IN_REPOSITORY = re.compile(r"(.*?)/(\.dvc/cache|\.git/(.+/)?annex/objects)/")
_DVC_OBJECT = re.compile(r".*/([0-9a-f]{2})/([0-9a-f]{30})")
_ANNEX_OBJECT = re.compile(r".*/(MD5|SHA(?:1|224|256|384|512))E?-[^/]*-([0-9a-f]{32,})[^/]*")
_SHARD = re.compile(r"[0-9a-f]{2}")


def may_read(location: str, model: Path) -> bool:
    if os.path.isabs(location) or os.pardir in Path(os.path.normpath(location)).parts:
        return False
    data, folder, real_model = (
        Path(os.path.realpath(x)) for x in (model.parent / location, model.parent, model)
    )
    repository = _IN_REPOSITORY.match(str(data))
    return (
        data.is_relative_to(folder)
        or data.parent == real_model.parent
        or (real_model.parent != folder and _share_a_store(data, real_model))
        or bool(repository and folder.is_relative_to(repository[1] or "/"))
        or _is_named_by_its_content(data)
    )


def _share_a_store(first: Path, second: Path) -> bool:
    """A large store is cut into folders by the first byte of a checksum."""
    are_cut = all(_SHARD.fullmatch(path.parent.name) for path in (first, second))
    return are_cut and first.parents[1] == second.parents[1]


def _is_named_by_its_content(path: Path) -> bool:
    """As in a store that projects share. Whoever made the link knew that file's checksum."""
    if found := _DVC_OBJECT.fullmatch(str(path)):
        algorithm, checksum = "md5", found[1] + found[2]
    elif found := _ANNEX_OBJECT.fullmatch(str(path)):
        algorithm, checksum = found[1].lower(), found[2]
    else:
        return False
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return True  # reading it fails, and says why
    return _checksum(path, algorithm, stamp(path)) == checksum


@functools.lru_cache(1024)
def _checksum(path: Path, algorithm: str, _: Stamp) -> str:
    hasher = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hasher).hexdigest()
