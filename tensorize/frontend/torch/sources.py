"""The module and the line of the user's that made a node."""

import os
import re

import torch

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
# Dynamo says how it reached a module.
_ROOT, _CHILD = re.compile(r"^[LG]\['\w+'\]\.?"), re.compile(r"\.?_modules\['([^']+)'\]")
_PYTORCH = os.path.dirname(torch.__file__) + os.sep


def source_of(node: torch.fx.Node) -> str:
    """Such as `encoder.0.query (model.py:12)`."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    module = _CHILD.sub(r".\1", _ROOT.sub("", paths[-1] if paths else "")).lstrip(".")
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [x for x in frames if not x[0].startswith((_PYTORCH, "<")) and "/torch/nn/" not in x[0]]
    line = f" ({os.path.basename(own[-1][0])}:{own[-1][1]})" if own else ""
    return (module or node.name) + line
