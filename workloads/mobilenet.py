"""MobileNetV2 with seeded weights, and batch normalisation folded in."""

import onnx

from tensorize.workloads.builder import GraphBuilder

# The expansion, the channels, the number of blocks, and the first block's stride.
_STAGES = (
    *((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)),
    *((6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)),
)
_STEM, _HEAD = 32, 1280
# Gains, as in resnet.py.
_BEFORE_RELU, _PROJECTION, _BRANCH_END = 2.0, 1.0, 0.1


def mobilenet_v2() -> onnx.ModelProto:
    image = ("float32", ("batch_size", 3, 224, 224))
    graph = GraphBuilder("mobilenet-v2", {"pixel_values": image})
    ends = [graph.constant(f"relu6.{end}", end, "float32") for end in (0, 6)]

    def conv(scope: str, x: str, shape: tuple[int, int, int], gain: float, stride: int = 1) -> str:
        y = graph.conv(scope, x, shape, gain, stride, group=shape[0] if shape[1] == 1 else 1)
        return graph.node(scope, "Clip", y, *ends) if gain == _BEFORE_RELU else y

    x, channels = conv("stem", "pixel_values", (_STEM, 3, 3), _BEFORE_RELU, 2), _STEM
    for stage, (expansion, width, blocks, stride) in enumerate(_STAGES):
        for block in range(blocks):
            scope, inner, y = f"stage.{stage}/block.{block}", expansion * channels, x
            if expansion > 1:
                y = conv(f"{scope}/expand", y, (inner, channels, 1), _BEFORE_RELU)
            y = conv(f"{scope}/depthwise", y, (inner, 1, 3), _BEFORE_RELU, 1 if block else stride)
            y = conv(
                f"{scope}/project", y, (width, inner, 1), _BRANCH_END if block else _PROJECTION
            )
            x, channels = graph.node(scope, "Add", y, x) if block else y, width
    return graph.classifier(conv("head", x, (_HEAD, channels, 1), _BEFORE_RELU), _HEAD)
