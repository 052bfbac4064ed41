"""Write an export's folder."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from tensorize.emulate import qemu_tools
from tensorize.frontend.folder import TOKENIZER
from tensorize.runtime import native
from tensorize.runtime.artifact import Artifact, Plan
from tensorize.runtime.cpu import LIBRARY
from tensorize.shipping.model_file import ModelFile
from tensorize.support import host
from tensorize.support.errors import TensorizeError
from tensorize.support.files import check_not_read, replacing, write_files
from tensorize.support.scratch import scratch_folder

SOURCES = Path(__file__).with_name("library")
SHARED_LIBRARY, MODEL, DLPACK = "libtensorize.so", "model.bin", "dlpack/dlpack.h"
CMAKE = """\
# find_package(tensorize) reads this, with tensorize_DIR set to this folder.
if(NOT TARGET tensorize::tensorize)
  add_library(tensorize::tensorize SHARED IMPORTED)
  set_target_properties(tensorize::tensorize PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/libtensorize.so"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}")
endif()
"""


def write_folder(artifact: Artifact, folder: str | Path, sources: Sequence[Path]) -> list[Path]:
    """Gives the files that it wrote, none of which may be among the `sources`."""
    _check_runs_alone(artifact)
    model = ModelFile(artifact)
    files = {
        "tensorize.h": (SOURCES / "tensorize.h").read_bytes(),
        DLPACK: (dlpack_folder() / DLPACK).read_bytes(),
        "tensorize-config.cmake": CMAKE.encode(),
        SHARED_LIBRARY: built_library(artifact.plan),
    }
    if TOKENIZER in artifact.files:
        files["tokenizer.json"] = artifact.files[TOKENIZER]
    paths = [Path(folder, name) for name in (*files, MODEL)]
    check_not_read(paths, sources)
    write_files(folder, {x: content for x, content in files.items() if x != DLPACK})
    write_files(Path(folder, DLPACK).parent, {Path(DLPACK).name: files[DLPACK]})
    with replacing(paths[-1]) as partial, partial.open("wb") as file:
        model.write(file)
    return paths


def _check_runs_alone(artifact: Artifact) -> None:
    plan = artifact.plan
    if plan.executor not in ("cpu", "cuda"):
        raise TensorizeError(
            f"An export is for x86, AArch64 or CUDA, and this artifact is for {plan.target}. "
            "Compile it with another --target, or run it from Python."
        )
    if plan.executor == "cpu" and LIBRARY not in artifact.files:
        raise TensorizeError(
            f"This artifact was not linked, since it was compiled on a machine that is not "
            f"{plan.platform}. Compile and export it on one that is."
        )
    if plan.executor == "cpu" and plan.facts.get("needs_tvm", True):
        raise TensorizeError(
            "This artifact calls TVM's runtime, which an export lacks. Compile it again if an "
            "earlier release made it, and otherwise remove the model's calls of packed functions."
        )


def dlpack_folder() -> Path:
    """TVM's interface ships the header."""
    package = importlib.util.find_spec("tvm_ffi")
    assert package is not None and package.origin is not None
    return Path(package.origin).with_name("include")


def built_library(plan: Plan, *options: str) -> bytes:
    """For the kernels' processor, or for this machine's if they are a GPU's."""
    sources = *native.CORE, *native.CPU, *sorted(SOURCES.glob("*.c"))
    link = "-shared", "-s", f"-Wl,-soname,{SHARED_LIBRARY}", "-ldl", "-o", SHARED_LIBRARY
    arguments = [*native.FLAGS, *options, f"-I{dlpack_folder()}", *map(str, sources), *link]
    with scratch_folder() as folder:
        if plan.platform == "aarch64":
            qemu_tools.compiler().run(*arguments, cwd=folder)
        elif plan.platform in ("cuda", host.architecture()):
            host.compile_c("build the library", *arguments, folder=folder)
        else:
            raise TensorizeError(f"Export this artifact on a machine that is {plan.platform}.")
        return (folder / SHARED_LIBRARY).read_bytes()
