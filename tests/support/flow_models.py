"""Small ONNX models with branches, loops, sequences and shapes that come from the data.

Each takes `x`, of any number of rows, and the integer `n`.
"""

import numpy as np
import onnx
from support.variable_models import Script

WIDTH = 32
FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64


def inputs(rows, n):
    x = np.random.default_rng([rows, n % 100]).normal(size=(rows, WIDTH))
    return {"x": x.astype("float32"), "n": np.array(n)}


def model_of(*builds):
    s = Script(x=["rows", WIDTH], n=("int64", []))
    return s.model(*(output for build in builds for output in build(s)))


def layer(s, x, width=WIDTH):
    return s.Tanh(s.MatMul(x, s.weight(WIDTH, width)))


def branches_of_different_shapes(s):
    return s.either(
        s.Greater("n", 2),
        lambda t: [layer(t, "x", 48), t.Neg("x")],
        lambda t: [t.Concat("x", layer(t, "x"), axis=0), "x"],
    )


def counted_loop(s):
    def step(t, at, x):
        return True, t.Add(layer(t, x), t.Cast(at, to=FLOAT)), t.ReduceSum(x, [1])

    last, rows = s.repeat("n", True, step, "x")
    return last, s.ReduceSum(rows, keepdims=0)


def loop_until_the_data_says(s):
    def step(t, _, x, count):
        return t.Greater(t.ReduceSum(t.Abs(x), keepdims=0), 3.0), t.Mul(x, 0.5), t.Add(count, 1)

    return s.repeat("", True, step, "x", 0)


def loop_that_grows_and_swaps(s):
    def step(t, _, a, b):
        return True, t.Concat(b, t.ReduceSum(a, [0]), axis=0), a

    return s.repeat("n", "", step, "x", s.Mul("x", 2.0))


def nested_bodies(s):
    def outer(t, at, x):
        def repeated(u):
            return [u.repeat(at, True, lambda v, _, y: (True, layer(v, y)), x)]

        return True, t.either(t.Equal(t.Mod(at, 2), 1), repeated, lambda u: [u.Add(x, "x")])

    return [s.repeat("n", True, outer, "x")]


def sequences(s):
    def step(t, at, items):
        return True, t.SequenceInsert(items, t.Slice("x", [0], t.shape(t.Add(at, 1)), [1]))

    items = s.repeat(s.Add("n", 1), True, step, s.SequenceEmpty())
    longer = s.SequenceErase(s.SequenceInsert(items, s.Neg("x"), s.Div("n", 2)), -1)
    return s.ConcatFromSequence(longer, axis=1), s.SequenceAt(items, "n"), s.SequenceLength(items)


def selected_rows(s):
    is_kept = s.Greater(s.Gather("x", 0, axis=1), 0.0)
    return layer(s, s.Compress("x", is_kept, axis=0)), s.NonZero(s.Greater("x", 1.5))


def unique_values(s):
    return s.Unique(s.Round(s.Mul("x", 2.0)), outputs=4)


def computed_shapes(s):
    steps = s.Cast(s.Range(1, s.Mul("n", 3), 2), to=FLOAT)
    ones = s.ConstantOfShape(s.shape("n", 2), value=onnx.numpy_helper.from_array(np.ones(1, "f4")))
    return (
        s.Expand(s.Unsqueeze(steps, [1]), s.shape(1, "n")),
        s.MatMul(ones, s.weight(2, 5)),
        layer(s, s.Slice("x", s.shape(s.Neg("n")), [2**62], [0])),
        s.Tile(s.Pad("x", s.shape(0, "n", 1, 0)), s.shape(s.Add("n", 1), 1)),
        *s.TopK("x", s.shape(s.Add("n", 1)), outputs=2),
    )


def suppressed_boxes(s):
    boxes = s.Unsqueeze(s.Abs(s.Slice("x", [0], [4], [1])), [0])
    scores = s.Unsqueeze(s.Transpose(s.Slice("x", [4], [7], [1])), [0])
    return [s.NonMaxSuppression(boxes, scores, s.shape("n"), [0.3], [-0.5], center_point_box=1)]


def recurrent_layer(s):
    steps = s.Reshape(s.Pad("x", [0, 0, 1, 0]), [-1, 2, WIDTH // 2])
    weights = s.weight(2, 64, WIDTH // 2) / 4, s.weight(2, 64, 16) / 4, s.weight(2, 128)
    return s.LSTM(steps, *weights, hidden_size=16, direction="bidirectional", outputs=3)


BUILDS = [
    *(branches_of_different_shapes, counted_loop, loop_until_the_data_says, nested_bodies),
    *(loop_that_grows_and_swaps, sequences, selected_rows, unique_values, computed_shapes),
    *(suppressed_boxes, recurrent_layer),
]
