"""ResNet-50 (version 1.5) with seeded weights, and batch normalisation folded in."""

import onnx

from tensorize.workloads.builder import GraphBuilder

_BLOCKS_PER_STAGE = (3, 4, 6, 3)
# Gains. A ReLU halves the power of what it is given, and a residual branch stays weak so that
# sixteen of them do not pile up.
_BEFORE_RELU, _SHORTCUT, _BRANCH_END = 2.0, 1.0, 0.1


def resnet50() -> onnx.ModelProto:
    graph = GraphBuilder("resnet50", {"pixel_values": ("float32", ("batch_size", 3, 224, 224))})

    def conv(scope: str, x: str, shape: tuple[int, int, int], stride: int, gain: float) -> str:
        y = graph.conv(scope, x, shape, gain, stride)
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
    return graph.classifier(x, channels)
