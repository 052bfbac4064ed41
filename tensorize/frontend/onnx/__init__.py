"""ONNX models to Relax modules with static shapes."""

from tensorize.frontend.onnx.load import load_onnx

__all__ = ["load_onnx"]
