"""What is known of a processor: from one of TVM's `llvm` targets, from LLVM, or as the host."""

from collections.abc import Iterable, Mapping
from typing import Any

import tvm

from tensorize.support import host
from tensorize.support.errors import MissingToolError


def triple_of(description: Mapping[str, Any], architecture: str) -> str:
    """A TVM target without a triple is for the host, unless it names a processor of this kind."""
    is_named = description.get("mcpu") not in (None, "generic", "native")
    return str(description.get("mtriple", architecture if is_named else host.architecture()))


def changes_in(description: Mapping[str, Any]) -> list[str]:
    """The features that it adds or takes away, each as `+avx2` is."""
    changes = description.get("mattr", [])
    return changes.split(",") if isinstance(changes, str) else [str(x) for x in changes]


def is_host(description: Mapping[str, Any]) -> bool:
    is_unnamed = description.get("mcpu") in (None, "native") and not description.get("mattr")
    return is_unnamed and triple_of(description, "").partition("-")[0] == host.architecture()


def llvm_features(
    architecture: str, cpu: str, having: Iterable[str] = (), changes: Iterable[str] = ()
) -> frozenset[str]:
    """With all that they imply. Empty for a processor that LLVM does not know."""
    codegen, generic = tvm.target.codegen, {"kind": "llvm", "mtriple": f"{architecture}-linux-gnu"}
    if cpu not in codegen.llvm_get_cpu_archlist(tvm.target.Target(generic)):
        return frozenset()
    own = {"mcpu": cpu, "mattr": [*(f"+{feature}" for feature in sorted(having)), *changes]}
    return frozenset(codegen.llvm_get_cpu_features(tvm.target.Target(generic | own)))


def own_processor(architecture: str, kind: str) -> str:
    if host.architecture() != architecture:
        raise MissingToolError(f"This processor is {host.architecture()}. Use an {kind} machine.")
    return f"{host.processor()}: {', '.join(sorted(host.features())) or 'no vector extensions'}"
