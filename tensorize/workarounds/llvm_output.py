"""TVM gives LLVM's object code only as a file, and LLVM ends the process if it cannot write."""

import errno
import os
import resource
from typing import Any

from tensorize.support.files import path_of


def object_code(module: Any) -> bytes:
    """Through a file in memory, which no full disk affects."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    # That limit holds for it too. An object is smaller than its text.
    if limit != resource.RLIM_INFINITY and len(module.inspect_source("ll")) > limit:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    with open(os.memfd_create("object"), "rb") as file:
        module.write_to_file(str(path_of(file.fileno())), "o")
        return file.read()
