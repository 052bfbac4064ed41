"""The names by which users know a node."""

from __future__ import annotations

import ast

import onnx


def domain_of(item: onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    return item.domain or "ai.onnx"


def node_name(node: onnx.NodeProto) -> str:
    return node.name or f"{node.op_type}:{next(filter(None, node.output), '')}"


def module_path(node: onnx.NodeProto) -> str | None:
    """The innermost PyTorch module that made the node, where the export records it."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            try:
                *_, module, _operation = ast.literal_eval(entry.value)
            except (ValueError, SyntaxError, TypeError):
                return None
            return str(module) or None
    return None
