"""Single layers with seeded weights."""

import onnx

from tensorize.workloads.builder import GraphBuilder


def convolution(
    *,
    batch: int,
    in_channels: int,
    height: int,
    width: int,
    out_channels: int,
    kernel_h: int,
    kernel_w: int,
    pad_h: int,
    pad_w: int,
    stride_h: int,
    stride_w: int,
) -> onnx.ModelProto:
    graph = GraphBuilder("convolution", {"input": ("float32", (batch, in_channels, height, width))})
    deviation = (in_channels * kernel_h * kernel_w) ** -0.5
    weight = graph.weight("weight", (out_channels, in_channels, kernel_h, kernel_w), deviation)
    pads, strides = [pad_h, pad_w] * 2, [stride_h, stride_w]
    graph.node("layer", "Conv", "input", weight, pads=pads, strides=strides)
    out_h = (height + 2 * pad_h - kernel_h) // stride_h + 1
    out_w = (width + 2 * pad_w - kernel_w) // stride_w + 1
    return graph.finish("output", ("float32", (batch, out_channels, out_h, out_w)))
