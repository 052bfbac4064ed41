"""The runtime's C sources. `pip` builds them as `_native`, and an export as its library."""

import os
from pathlib import Path

FOLDER = Path(__file__).parent
CORE = [FOLDER / f"{x}.c" for x in ("errors", "program", "sizes", "layout", "flow", "session")]
CPU = [FOLDER / f"{x}.c" for x in ("library", "steps", "cpu", "stop", "pool")]
FLAGS = ["-O2", "-fPIC", "-pthread", "-fvisibility=hidden", f"-I{FOLDER}"]


def _keep_up_with_the_clone() -> None:
    """An editable install follows the Python files by itself, and this makes it follow these."""
    built = FOLDER / "_native.abi3.so"
    changed = max(x.stat().st_mtime for x in FOLDER.glob("*.[ch]"))
    if built.exists() and built.stat().st_mtime >= changed:
        return
    import sysconfig

    from tensorize.support import host

    options = *FLAGS, f"-I{sysconfig.get_path('include')}", "-shared", "-ldl"
    partial = built.with_name(f"{os.getpid()}.so")
    host.compile_c("build the runtime", *CORE, *CPU, FOLDER / "module.c", *options, "-o", partial)
    partial.replace(built)


if (FOLDER.parents[2] / "scripts" / "setup").exists():
    _keep_up_with_the_clone()
