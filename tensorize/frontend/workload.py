"""What every front end produces."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorize.frontend.actions import Action
from tensorize.frontend.quantised import Constant
from tensorize.sizes.requirement import Requirement
from tensorize.sizes.tensors import TensorSpec

if TYPE_CHECKING:
    import onnx
    from tvm import IRModule

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class NotImported:
    """A node that the front end could not convert, or whatever else `compile` would refuse."""

    source: str
    operator: str
    # What `compile` says, and the same without the node's name.
    message: str
    reason: str
    # For a node that only cannot be reached: the source of the one at fault.
    cause: str | None = None


@dataclass(frozen=True)
class Workload:
    """A Relax module whose extents are numbers or sizes, and the names that its user knows.

    The parameters of `main` are the inputs, then the weights, in order. It returns a tensor, or
    a flat tuple of tensors, one for each name in `outputs`. Weights stay NumPy arrays, or
    records of codes and scales, so that no pass copies them.

    If `not_imported` is not empty the module is for reporting only: the results of those nodes
    stand among the inputs.
    """

    name: str
    module: IRModule
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[str, ...]
    weights: tuple[Constant, ...] = ()
    # Where `main` holds a narrower type as its bits. The inputs have their own.
    output_types: Mapping[str, str] = field(default_factory=dict)
    # Name of a variable of `main` -> the name that the user knows. A binding that is not listed
    # belongs to the next one that is; with none after it, it goes by its variable's name.
    sources: Mapping[str, str] = field(default_factory=dict)
    # Root causes first.
    not_imported: tuple[NotImported, ...] = ()
    # The sizes that were assumed for dimensions left unbound.
    assumed: Mapping[str, int] = field(default_factory=dict)
    # Tuned configurations that `pipeline` left in the module, by contraction key.
    configs: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # What its nodes need of the sizes that vary.
    requirements: tuple[Requirement, ...] = ()
    # By the name of a variable of `main`: what its binding stands for, and the bodies of that.
    actions: Mapping[str, tuple[Action, tuple[Workload, ...]]] = field(default_factory=dict)
    # Files that its artifact carries, such as a decoder's tokenizer.
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    # For a body, the name of the node that holds it.
    caller: str = ""
    # The same computation in other forms, for references and peers.
    # `original` is a module that TVM can build, with its weights, where `module` has actions.
    original: tuple[IRModule, tuple[Constant, ...]] | None = None
    onnx_model: Path | onnx.ModelProto | None = None
    torch_module: Any = None  # an `Eager`
    numpy_function: Callable[[Arrays], Arrays] | None = None
    # NumPy's fastest way at the workload's own precision; `numpy_function` is its most exact.
    numpy_peer: Callable[[Arrays], Arrays] | None = None

    @property
    def with_bodies(self) -> list[Workload]:
        bodies = (body for _, own in self.actions.values() for body in own)
        return [self, *(inner for body in bodies for inner in body.with_bodies)]
