"""Which of a model's inputs decide a shape or a branch, and so must be known to compile it."""

import onnx

from tensorize.frontend.onnx.order import reads

# By their positions among an operator's inputs.
_DECIDING = {
    **dict.fromkeys(("AffineGrid", "CenterCropPad", "CumProd", "CumSum", "Expand", "OneHot"), (1,)),
    **dict.fromkeys(("Reshape", "Split", "Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"), (1,)),
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"), (0,)),
    **{"Dropout": (1, 2), "If": (0,), "Pad": (1, 3), "Range": (0, 1, 2)},
    **{"Resize": (1, 2, 3), "Slice": (1, 2, 3, 4), "SplitToSequence": (1,)},
}


def deciding_inputs(graph: onnx.GraphProto) -> list[str]:
    makers = {name: node for node in graph.node for name in node.output}
    pending = [
        name
        for node in graph.node
        for at, name in enumerate(node.input)
        if at in ((1,) if node.op_type.startswith("Reduce") else _DECIDING.get(node.op_type, ()))
    ]
    needed = set()
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            if name in makers and makers[name].op_type not in ("Shape", "Size"):
                pending += reads(makers[name])
    weights = {tensor.name for tensor in graph.initializer}
    return [x.name for x in graph.input if x.name in needed - weights]
