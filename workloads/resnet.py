"""ResNet-50 (version 1.5) with seeded weights, and batch normalisation folded in."""

import math

import onnx

from tensorize.workloads.builder import GraphBuilder

_BLOCKS_PER_STAGE = (3, 4, 6, 3)
_CLASSES = 1000
# The weights' variance, times the number of inputs to each sum. A ReLU halves the power of what
# it is given, and a residual branch stays weak so that sixteen of them do not pile up.
_BEFORE_RELU, _SHORTCUT, _BRANCH_END = 2.0, 1.0, 0.1


def resnet50() -> onnx.ModelProto:
    graph = GraphBuilder("resnet50", {"pixel_values": ("float32", ("batch_size", 3, 224, 224))})

    def conv(scope: str, x: str, shape: tuple[int, int, int], stride: int, gain: float) -> str:
        filters, channels, size = shape
        deviation = math.sqrt(gain / (channels * size * size))
        weight = graph.weight(f"{scope}.weight", (filters, channels, size, size), deviation)
        bias = graph.weight(f"{scope}.bias", (filters,), 0.05)
        y = graph.node(scope, "Conv", x, weight, bias, strides=[stride] * 2, pads=[size // 2] * 4)
        return graph.node(scope, "Relu", y) if gain == _BEFORE_RELU else y

    x = conv("stem", "pixel_values", (64, 3, 7), 2, _BEFORE_RELU)
    x = graph.node("stem", "MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for stage, blocks in enumerate(_BLOCKS_PER_STAGE):
        width = 64 * 2**stage
        for block in range(blocks):
            scope, stride = f"stage.{stage}/block.{block}", 2 if stage and not block else 1
            y = conv(f"{scope}/reduce", x, (width, channels, 1), 1, _BEFORE_RELU)
            y = conv(f"{scope}/spatial", y, (width, width, 3), stride, _BEFORE_RELU)
            y = conv(f"{scope}/expand", y, (4 * width, width, 1), 1, _BRANCH_END)
            if block == 0:
                x = conv(f"{scope}/shortcut", x, (4 * width, channels, 1), stride, _SHORTCUT)
            x = graph.node(scope, "Relu", graph.node(scope, "Add", y, x))
            channels = 4 * width
    x = graph.node("pool", "Flatten", graph.node("pool", "GlobalAveragePool", x))
    weight = graph.weight("classifier.weight", (_CLASSES, channels), channels**-0.5)
    bias = graph.weight("classifier.bias", (_CLASSES,), 0.05)
    graph.node("classifier", "Gemm", x, weight, bias, transB=1)
    return graph.finish("logits", ("float32", ("batch_size", _CLASSES)))
