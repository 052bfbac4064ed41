"""The names by which users know a node."""

from __future__ import annotations

import ast

import onnx

_SCOPES, _REWRITES = "pkg.torch.onnx.name_scopes", "pkg.onnxscript.rewriter.rule_name"
# The PyTorch front end gives each node its source. One that it refused has this domain, and a why.
SOURCE, REFUSAL, TORCH = "tensorize.source", "tensorize.refusal", "pytorch"


def domain_of(item: onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    return item.domain or "ai.onnx"


def node_name(node: onnx.NodeProto) -> str:
    # Protobuf gives bytes for a name that is not UTF-8.
    return str(node.name) or f"{node.op_type}:{next(filter(None, node.output), '')}"


def notes_of(node: onnx.NodeProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in node.metadata_props}


def module_path(node: onnx.NodeProto) -> str | None:
    """The innermost PyTorch module that made the node, where the export records it."""
    notes = notes_of(node)
    if SOURCE in notes:
        return notes[SOURCE]
    # A product that absorbed a batch norm is recorded under the norm, but keeps its own weight.
    weight = node.input[1] if len(node.input) > 1 else ""
    if "FuseBatchNorm" in notes.get(_REWRITES, "") and weight.endswith(".weight"):
        return weight.removesuffix(".weight")
    if _SCOPES not in notes:
        return None
    try:
        *_, module, _operation = ast.literal_eval(notes[_SCOPES])
    except (ValueError, SyntaxError, TypeError):
        return None
    return str(module) or None
