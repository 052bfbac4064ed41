"""Models with seeded weights whose sizes vary: a U-Net, a detector and a BiLSTM."""

import onnx

from tensorize.workloads.builder import GraphBuilder

_IMAGE = {"pixel_values": ("float32", ("batch_size", 3, "height", "width"))}


def _block(
    g: GraphBuilder, scope: str, x: str, channels: int, filters: int, stride: int = 1
) -> str:
    return g.node(scope, "Relu", g.conv(scope, x, (filters, channels, 3), 2, stride))


def unet(classes: int = 2, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> onnx.ModelProto:
    """Ronneberger's, with padding. An image's sides must be multiples of 16."""
    g, skipped = GraphBuilder("unet", _IMAGE), []

    def twice(scope: str, x: str, channels: int, filters: int) -> str:
        return _block(
            g, f"{scope}.1", _block(g, f"{scope}.0", x, channels, filters), filters, filters
        )

    x = twice("down0", "pixel_values", 3, widths[0])
    for level in range(1, len(widths)):
        skipped.append(x)
        x = g.node(f"down{level}", "MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        x = twice(f"down{level}", x, widths[level - 1], widths[level])
    for level in reversed(range(len(widths) - 1)):
        scope, narrow, wide = f"up{level}", *widths[level : level + 2]
        weight = g.weight(f"{scope}.weight", (wide, narrow, 2, 2), wide**-0.5)
        x = g.node(scope, "ConvTranspose", x, weight, strides=[2, 2])
        x = twice(scope, g.node(scope, "Concat", skipped[level], x, axis=1), 2 * narrow, narrow)
    g.conv("head", x, (classes, widths[0], 1), 1, 1)
    return g.finish("logits", ("float32", ("batch_size", classes, "height", "width")))


def detector(
    classes: int = 20, widths: tuple[int, ...] = (16, 32, 64, 128, 256)
) -> onnx.ModelProto:
    """One stage at three scales. It gives the image, the class and the box of each find."""
    g, x, channels, cells = GraphBuilder("detector", _IMAGE), "pixel_values", 3, []

    def numbers(name: str, *values: int) -> str:
        return g.constant(name, values, "int64")

    for level, filters in enumerate(widths):
        scope, stride = f"level{level}", 2 << level
        x = _block(g, f"{scope}.down", x, channels, filters, stride=2)
        x = g.node(scope, "Add", x, _block(g, f"{scope}.mix", x, filters, filters)) if level else x
        channels = filters
        if level >= 2:
            head = g.conv(f"{scope}.head", x, (4 + classes, filters, 1), 0.1, 1)
            flat = g.node(scope, "Reshape", head, numbers(f"{scope}.flat", 0, 0, -1))
            cells.append(_placed(g, scope, head, flat, stride, classes))
    cells_of_all = g.node("cells", "Concat", *cells, axis=2)
    boxes, logits = (
        g.node(
            name,
            "Slice",
            cells_of_all,
            numbers(f"{name}.from", a),
            numbers(f"{name}.to", b),
            numbers(f"{name}.axis", 1),
        )
        for name, a, b in (("boxes", 0, 4), ("scores", 4, 4 + classes))
    )
    limits = (
        numbers("most", 50),
        *(g.constant(n, [x], "float32") for n, x in (("iou", 0.45), ("floor", 0.8))),
    )
    boxes, scores = (
        g.node("boxes", "Transpose", boxes, perm=[0, 2, 1]),
        g.node("scores", "Sigmoid", logits),
    )
    g.node("finds", "NonMaxSuppression", boxes, scores, *limits, center_point_box=1)
    return g.finish("finds", ("int64", ("finds", 3)))


def _placed(g: GraphBuilder, scope: str, head: str, flat: str, stride: int, classes: int) -> str:
    """Each cell's outputs, with its box as a centre and a size in pixels."""

    def node(name: str, operator: str, *inputs: str, **attributes: object) -> str:
        return g.node(f"{scope}.{name}", operator, *inputs, **attributes)

    def constant(name: str, value: object, dtype: str = "int64") -> str:
        return g.constant(f"{scope}.{name}", value, dtype)

    width = node("width", "Gather", node("grid", "Shape", head), constant("across", 3))
    count = node("count", "Gather", node("cells", "Shape", flat), constant("along", 2))
    cell = node("cell", "Range", constant("first", 0), count, constant("next", 1))
    axis = constant("axis", [0])
    place = (node(x, "Unsqueeze", node(x, x, cell, width), axis) for x in ("Mod", "Div"))
    corner = node(
        "corner", "Cast", node("corner", "Concat", *place, axis=0), to=onnx.TensorProto.FLOAT
    )
    centre, size, logits = (
        node(
            name,
            "Slice",
            flat,
            constant(f"{name}.from", [a]),
            constant(f"{name}.to", [b]),
            constant(f"{name}.axis", [1]),
        )
        for name, a, b in (("centre", 0, 2), ("size", 2, 4), ("logits", 4, 4 + classes))
    )
    centre = node("centre", "Add", node("centre", "Sigmoid", centre), corner)
    size = node("size", "Mul", node("size", "Sigmoid", size), constant("reach", 8, "float32"))
    box = node(
        "box",
        "Mul",
        node("box", "Concat", centre, size, axis=1),
        constant("stride", stride, "float32"),
    )
    return node("all", "Concat", box, logits, axis=1)


def bilstm(
    features: int = 128, width: int = 256, layers: int = 2, tags: int = 32
) -> onnx.ModelProto:
    """A tagger, with time as its first axis."""
    g = GraphBuilder(
        "bilstm", {"features": ("float32", ("sequence_length", "batch_size", features))}
    )
    x, joined = "features", g.constant("joined", [0, 0, -1], "int64")
    for layer, depth in enumerate([features] + [2 * width] * (layers - 1)):
        scope, shapes = f"lstm{layer}", ((4 * width, depth), (4 * width, width), (8 * width,))
        weights = (
            g.weight(f"{scope}.{name}", (2, *x), width**-0.5)
            for name, x in zip("WRB", shapes, strict=True)
        )
        x = g.node(scope, "LSTM", x, *weights, direction="bidirectional", hidden_size=width)
        x = g.node(scope, "Reshape", g.node(scope, "Transpose", x, perm=[0, 2, 1, 3]), joined)
    g.dense("tags", x, 2 * width, tags)
    return g.finish("logits", ("float32", ("sequence_length", "batch_size", tags)))
