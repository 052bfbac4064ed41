"""PyTorch's graphs, by way of its own decompositions and its own translations to ONNX."""

import importlib.util
import sys
from typing import Any

from tensorize.support.errors import MissingToolError, TensorizeError

SUFFIX = ".pt2"


def traced_if_pytorch(workload: Any, example_inputs: Any) -> Any:
    """Any other workload stays as it is, and PyTorch unimported."""
    torch = sys.modules.get("torch")
    is_module = bool(torch and isinstance(workload, torch.nn.Module))
    if example_inputs is not None and not is_module:
        raise TensorizeError(
            f"example_inputs is for a PyTorch module, and this is a {type(workload).__name__}. "
            "Remove it."
        )
    if not (is_module or (torch and isinstance(workload, torch.export.ExportedProgram))):
        return workload
    from tensorize.frontend.torch.programs import trace

    return trace(workload, example_inputs)


def require_pytorch(what: str) -> None:
    if not importlib.util.find_spec("torch"):
        raise MissingToolError(f"{what} needs PyTorch. Run: {sys.executable} -m pip install torch")
