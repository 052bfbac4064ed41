"""Random ONNX graphs, each with the bounds of its right answers.

A graph is made from a seed and a list of steps. It stays valid without any of them, so one that
fails is shrunk by leaving steps out.
"""

import math
import random
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper
from support import bounded
from support.bounded import Bounded
from support.onnx_graphs import graph, info, model, node

FLOATS = ["float32"] * 6 + ["float16", "bfloat16"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "int32"]
SPECIAL = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-40, 1e30, -1e9, 1e-12, 65504]
MOST_ELEMENTS = 300_000

erf, erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))
MONOTONIC = {
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Erf": erf,
    "Exp": np.exp,
    "Log": np.log,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}
WAVY = {
    "Cos": np.cos,
    "Gelu": lambda x: x * (erfc(-x / math.sqrt(2)) / 2),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Sin": np.sin,
}
EXACT = {"Abs": np.abs, "Neg": np.negative, "Relu": lambda x: np.maximum(x, 0), "Sign": np.sign}
STEPPED = {"Ceil": np.ceil, "Floor": np.floor, "Round": np.rint}
RING = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
BITS = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}
ORDERS = {"Less": np.less, "GreaterOrEqual": np.greater_equal, "Equal": np.equal}


@dataclass(frozen=True)
class Value:
    name: str
    known: Bounded
    # The name of each dimension that varies, and None for the others.
    names: tuple

    @property
    def shape(self):
        return self.known.shape


class Graph:
    """Each public method is a step. It adds nodes after the value `x`, or nothing."""

    def __init__(self, seed, steps):
        self.nodes, self.inputs, self.constants, self.dimensions = [], {}, {}, {}
        self.count = 0
        self._reseed(seed)
        rank, varies = self.draw([1, 2, 2, 3, 3, 4, 4, 4]), self.random.random() < 0.35
        shapes = {1: [[7, 64, 1000, 70_000]], 2: [[1, 5, 40], [3, 33, 128, 5000]]}
        shapes |= {
            3: [[1, 3], [5, 24, 70], [8, 17, 32]],
            4: [[1, 2], [3, 16, 32], [6, 14], [9, 16]],
        }
        shape = [self.draw(x) for x in shapes[rank]]
        names = tuple(
            f"n{at}" if varies and self.random.random() < 0.5 else None for at in range(rank)
        )
        self.values = [self._input(shape, self.draw(FLOATS * 3 + INTEGERS), names)]
        with np.errstate(all="ignore"):
            for name, step_seed in steps:
                self._reseed(step_seed)
                x = self.values[-1] if self.random.random() < 0.85 else self.draw(self.values)
                if (made := getattr(self, name)(x)) and made.known.middle.size <= MOST_ELEMENTS:
                    self.values.append(made)
        self._reseed(seed)
        picked = [self.values[-1], *self.random.choices(self.values, k=self.draw([0, 1, 3]))]
        self.outputs = {f"y{at}": x.known for at, x in enumerate(picked)}
        self.nodes += [node("Identity", x.name, f"y{at}") for at, x in enumerate(picked)]

    def model(self):
        proto = model(self.nodes, self.inputs, self.constants, " ".join(self.outputs), opset=22)
        for given in proto.graph.input:
            for dimension, name in zip(
                given.type.tensor_type.shape.dim, self.dimensions[given.name], strict=True
            ):
                if name:
                    dimension.dim_param = name
        return proto

    def _reseed(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.draw = self.random.choice

    def _array(self, shape, dtype, is_tame=False):
        numbers = self.numbers
        if "float" not in dtype:
            limits = np.iinfo(dtype)
            ends = self.draw([(limits.min, limits.max), (max(limits.min, -9), 9)])
            x = np.asarray(numbers.integers(*ends, shape, dtype, endpoint=True))
            x[numbers.random(shape) < 0.05] = self.draw([limits.min, limits.max])
            return x
        x = np.asarray(numbers.normal(size=shape))
        kind = "normal" if is_tame else self.draw(["normal", "wide", "offset", "sparse", "special"])
        if kind == "wide":
            x = (
                x
                * 10 ** numbers.uniform(-1, 1, shape) ** 3
                * 10.0 ** numbers.integers(-9, 9, shape)
            )
        elif kind == "offset":
            x = x * self.draw([0, 1]) + self.draw([0.1, 200.1, -3000])
        elif kind == "sparse":
            x = abs(x) * (numbers.random(shape[-2:]) < self.draw([0.03, 0.5]))
        x = np.asarray(x)
        for _ in range(self.draw([1, 4]) * (kind == "special")):
            x.flat[self.random.randrange(x.size)] = self.draw(SPECIAL)
        with np.errstate(all="ignore"):
            return x.astype(dtype)

    def _input(self, shape, dtype, names):
        name = f"x{len(self.inputs)}"
        self.inputs[name], self.dimensions[name] = self._array(shape, dtype), names
        return Value(name, Bounded.exactly(self.inputs[name]), names)

    def _constant(self, array):
        self.constants[name := f"c{len(self.constants)}"] = array = np.asarray(array)
        return Value(name, Bounded.exactly(array), (None,) * array.ndim)

    def _add(self, operator, operands, known, names=None, **attributes):
        operands = [x if isinstance(x, Value) else self._constant(x) for x in operands]
        self.count += 1
        name = f"t{self.count}"
        self.nodes.append(node(operator, " ".join(x.name for x in operands), name, **attributes))
        return Value(name, known, operands[0].names if names is None else tuple(names))

    def _partner(self, x):
        """A value of its type that broadcasts to its shape."""
        dtype, kind = x.known.dtype, self.draw(["earlier", "input", "weights", "number", "number"])
        if kind == "earlier":
            form = x.shape, x.names, dtype
            return self.draw(
                [x, *(y for y in self.values if (y.shape, y.names, y.known.dtype) == form)]
            )
        if kind == "number":
            is_special = x.known.is_float and self.random.random() < 0.4
            number = np.array(self.draw(SPECIAL)).astype(dtype) if is_special else None
            return self._constant(self._array((), dtype) if number is None else number)
        kept = [self.random.random() < 0.7 and (kind == "input" or not name) for name in x.names]
        kept = [
            x and not (name or "").startswith("?") for x, name in zip(kept, x.names, strict=True)
        ]
        shape = [n if keeps else 1 for n, keeps in zip(x.shape, kept, strict=True)]
        if kind == "weights":
            return self._constant(self._array(shape, dtype))
        return self._input(
            shape, dtype, tuple(n if k else None for n, k in zip(x.names, kept, strict=True))
        )

    def _given(self, array, names=None):
        """An input with those contents."""
        value = self._input((), "float32", names or (None,) * np.ndim(array))
        self.inputs[value.name] = np.asarray(array)
        return replace(value, known=Bounded.exactly(array))

    def _axis(self, x):
        return self.random.randrange(len(x.shape))

    def _resized(self, x, *axes, by_data=False):
        """The names, with new ones for dimensions that are computed."""
        return [
            f"?{self.count}.{at}" if (name or by_data) and at in axes else name
            for at, name in enumerate(x.names)
        ]

    def _numbers(self, x, axis, *lists):
        """As constants or as inputs, and the names of a result whose axis they decide."""
        by_data = self.random.random() < 0.3
        made = [self._given(each) if by_data else each for each in lists]
        return made, self._resized(x, axis, by_data=by_data)

    def _body(self, first, inputs, *outputs):
        """Of the nodes from that one on."""
        copies = [self._add("Identity", [x], None).name for x in outputs]
        made = graph(self.nodes[first:], outputs=" ".join(copies))
        made.input.extend(inputs)
        del self.nodes[first:]
        return made

    def function(self, x):
        if not x.known.is_float:
            name = self.draw(["Abs", "Sign"] + ["Neg"] * x.known.dtype.startswith("int"))
            return self._add(
                name, [x], replace(x.known, middle=np.asarray(EXACT[name](x.known.middle)))
            )
        table = self.draw([MONOTONIC] * 6 + [WAVY] * 2 + [EXACT] * 2 + [STEPPED])
        name = self.draw(list(table))
        roundings = 0 if table in (EXACT, STEPPED) else 256 if name == "Gelu" else 16
        is_monotonic = table is not WAVY and name != "Abs"
        return self._add(
            name, [x], bounded.function_of(table[name], x.known, roundings, is_monotonic)
        )

    def arithmetic(self, x):
        name, pair = self.draw(list(RING)), self.random.sample([x, self._partner(x)], 2)
        return self._add(
            name, pair, bounded.arithmetic(RING[name], *(y.known for y in pair)), x.names
        )

    def limit(self, x):
        name, pair = self.draw(["Max", "Min"]), self.random.sample([x, self._partner(x)], 2)
        function = np.maximum if name == "Max" else np.minimum
        return self._add(
            name, pair, bounded.arithmetic(function, *(y.known for y in pair), True), x.names
        )

    def divide(self, x):
        if x.known.is_float:
            a, b = self.random.sample([x, self._partner(x)], 2)
            return self._add(
                "Div", [a, b], bounded.quotient(a.known, b.known, b.name[0] != "t"), x.names
            )
        by = np.array(
            self.draw([1, 2, 3, 8, 12, 100] + [-7] * (x.known.dtype[0] == "i")), x.known.dtype
        )
        operator, function, attributes = self.draw(
            [
                ("Div", lambda a, b: (a - np.fmod(a, b)) // b, {}),
                ("Mod", np.mod, {}),
                ("Mod", np.fmod, {"fmod": 1}),
            ]
        )
        return self._add(
            operator,
            [x, by],
            bounded.arithmetic(function, x.known, Bounded.exactly(by)),
            **attributes,
        )

    def bits(self, x):
        if x.known.is_float:
            return None
        if x.known.dtype[0] == "u" and self.random.random() < 0.5:
            by, way = np.array(self.draw([1, 3, 7]), x.known.dtype), self.draw(["LEFT", "RIGHT"])
            shift = np.left_shift if way == "LEFT" else np.right_shift
            return self._add(
                "BitShift",
                [x, by],
                bounded.arithmetic(shift, x.known, Bounded.exactly(by)),
                direction=way,
            )
        name, y = self.draw(list(BITS)), self._partner(x)
        return self._add(name, [x, y], bounded.arithmetic(BITS[name], x.known, y.known))

    def power(self, x):
        if x.known.dtype in ("int32", "int64"):
            n = np.array(self.draw([2, 3, 5, 21]), x.known.dtype)
            return self._add(
                "Pow", [x, n], bounded.arithmetic(np.power, x.known, Bounded.exactly(n))
            )
        if x.known.is_float:
            n = self.draw([0.5, 3, 5])
            known = bounded.function_of(lambda y: np.power(y, np.full_like(y, n)), x.known)
            is_over = np.isinf(known.middle) & np.isfinite(x.known.middle)  # it is a product
            known = replace(known, reach=np.where(is_over, np.inf, known.reach))
            return self._add("Pow", [x, np.float32(n)], known)

    def choose(self, x):
        name, y = self.draw(list(ORDERS)), self._partner(x)
        test = self._add(name, [x, y], bounded.compared(ORDERS[name], x.known, y.known))
        if x.known.is_float and self.random.random() < 0.2:
            doubts = np.where(np.isinf(x.known.reach), np.inf, 0)
            test = self._add("IsNaN", [x], Bounded(np.isnan(x.known.middle), doubts, "bool"))
        if self.random.random() < 0.3:
            test = self._add("Not", [test], replace(test.known, middle=~test.known.middle))
        pair = self.random.sample([x, self._partner(x)], 2)
        return self._add(
            "Where", [test, *pair], bounded.chosen(test.known, *(y.known for y in pair))
        )

    def cast(self, x):
        dtype = self.draw(FLOATS * 2 + INTEGERS)
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self._add("Cast", [x], bounded.converted(x.known, dtype), to=code)

    def positions(self, x):
        """Integers that come from no tensor's contents."""
        length = self._add("Squeeze", [self._add("Shape", [x], None, start=-1)], None)
        known = Bounded.exactly(np.arange(x.shape[-1]))
        return self._add("Range", [np.int64(0), length, np.int64(1)], known, x.names[-1:])

    def reduce(self, x):
        axes = sorted({self.random.randrange(len(x.shape)) for _ in range(self.draw([1, 3]))})
        name, over = (
            self.draw(["Sum", "Mean", "Max", "Min"]),
            {"axis": tuple(axes), "keepdims": True},
        )
        if not x.known.is_float and (name == "Mean" or x.known.dtype[-2:] not in ("32", "64")):
            return None
        if name == "Mean":
            known = bounded.mean(x.known, axes)
        elif name == "Sum":
            known = bounded.summed(lambda y: y.sum(**over), x.known)
        else:
            known = bounded.extreme(lambda y: getattr(y, name.lower())(**over), x.known)
        names = [None if at in axes else n for at, n in enumerate(x.names)]
        total = self._add(f"Reduce{name}", [x, axes], known, names)
        if self.random.random() < 0.5:
            return total
        return self._add("Sub", [x, total], bounded.arithmetic(np.subtract, x.known, known))

    def running_sum(self, x):
        if x.known.dtype in ("float32", "int32", "int64"):
            axis = self._axis(x)
            known = bounded.summed(lambda y: y.cumsum(axis), x.known)
            return self._add("CumSum", [x, np.int64(axis)], known)

    def softmax(self, x):
        axis = self.random.randrange(len(x.shape))
        return x.known.is_float and self._add(
            "Softmax", [x], bounded.softmax(x.known, axis), axis=axis
        )

    def normalise(self, x):
        if not x.known.is_float or x.names[-1]:
            return None
        wide, scale = x.known.widened(), self._array(x.shape[-1:], x.known.dtype, True)
        centred = bounded.arithmetic(np.subtract, wide, bounded.mean(wide, [-1]))
        spread = bounded.mean(bounded.arithmetic(np.multiply, centred, centred), [-1])
        spread = bounded.arithmetic(np.add, spread, Bounded.exactly(np.float32(1e-5)))
        known = bounded.quotient(centred, bounded.function_of(np.sqrt, spread))
        known = bounded.arithmetic(np.multiply, known, Bounded.exactly(scale))
        return self._add("LayerNormalization", [x, scale], bounded.converted(known, x.known.dtype))

    def _product(self, a, b):
        def multiply(p, q):  # BLAS may skip a zero, and so a NaN
            is_plain = np.isfinite(p).all() and np.isfinite(q).all()
            return p @ q if is_plain else np.einsum("...ik,...kj->...ij", p, q)

        known = bounded.summed(multiply, a.known, replace(b.known))
        return self._add("MatMul", [a, b], known, (*a.names[:-1], b.names[-1]))

    def _turned(self, x):
        order = [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2]
        return self._transposed(x, order)

    def _transposed(self, x, order):
        known = x.known.moved(lambda y: y.transpose(order))
        return self._add("Transpose", [x], known, [x.names[at] for at in order], perm=order)

    def matmul(self, x):
        if len(x.shape) < 2 or not (x.known.is_float or x.known.dtype == "int32"):
            return None
        if x.names[-1] or self.random.random() < 0.25:
            return x.shape[-2] <= 128 and self._product(x, self._turned(x))
        weights = self._array(
            [x.shape[-1], self.draw([1, 7, 48])], x.known.dtype, self.random.random() < 0.8
        )
        return self._product(x, self._constant(weights))

    def attention(self, x):
        if len(x.shape) < 3 or x.known.dtype != "float32" or any(x.names[-2:]) or x.shape[-2] > 128:
            return None
        k, v = (
            self._input(x.shape, "float32", x.names) if "?" not in str(x.names) else x for _ in "kv"
        )
        scores, seen = self._product(x, self._turned(k)), np.tri(x.shape[-2], dtype=bool)
        fill = np.float32(self.draw([-np.inf, -1e4, -65504, -3e38]))
        if self.random.random() < 0.5:
            mask = self._constant(np.where(seen, np.float32(0), fill))
            scores = self._add(
                "Add", [scores, mask], bounded.arithmetic(np.add, scores.known, mask.known)
            )
        else:
            known = bounded.chosen(Bounded.exactly(seen), scores.known, Bounded.exactly(fill))
            scores = self._add("Where", [seen, scores, fill], known, scores.names)
        shares = self._add("Softmax", [scores], bounded.softmax(scores.known, -1))
        if self.random.random() < 0.4:
            doubts = np.where(np.isinf(shares.known.reach), np.inf, 0)
            is_nan = self._add(
                "IsNaN", [shares], Bounded(np.isnan(shares.known.middle), doubts, "bool")
            )
            known = bounded.chosen(is_nan.known, Bounded.exactly(np.float32(0)), shares.known)
            shares = self._add("Where", [is_nan, np.float32(0), shares], known)
        return self._product(shares, v)

    def _windows(self, x, size, stride, fill):
        padded = np.pad(x, [(0, 0), (0, 0), *[(size // 2,) * 2] * 2], constant_values=fill)
        return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]

    def convolve(self, x):
        if len(x.shape) != 4 or not x.known.is_float or x.names[1] or x.shape[1] > 64:
            return None
        size, stride = self.draw([1, 3, 3, 3, 5]), self.draw([1, 1, 2])
        groups = self.draw([1, 1, 1, x.shape[1]])
        shape = [groups if groups > 1 else self.draw([4, 32]), x.shape[1] // groups, size, size]
        weights = self._array(shape, x.known.dtype, self.random.random() < 0.8)

        def add(data, filters):
            seen = self._windows(data, size, stride, 0)
            if groups > 1:
                return np.einsum("ncyxrs,crs->ncyx", seen, filters[:, 0])
            is_plain = bool(np.isfinite(data).all() and np.isfinite(filters).all())
            return np.einsum("ncyxrs,fcrs->nfyx", seen, filters, optimize=is_plain)

        known = bounded.summed(add, x.known, Bounded.exactly(weights))
        window = {"pads": [size // 2] * 4, "strides": [stride] * 2, "group": groups}
        return self._add("Conv", [x, weights], known, self._resized(x, 2, 3), **window)

    def pool(self, x):
        if len(x.shape) == 4 and x.known.is_float:
            known = bounded.summed(
                lambda y: self._windows(y, 3, 2, 0).sum((4, 5)), x.known.widened()
            )
            known = bounded.arithmetic(np.divide, known, Bounded.exactly(np.float32(9)))
            window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
            return self._add(
                "AveragePool",
                [x],
                bounded.converted(known, x.known.dtype),
                self._resized(x, 2, 3),
                count_include_pad=1,
                **window,
            )

    def transpose(self, x):
        return self._transposed(x, self.random.sample(range(len(x.shape)), len(x.shape)))

    def reshape(self, x):
        lead = max((at + 1 for at, name in enumerate(x.names) if name), default=0)
        rest, shape = math.prod(x.shape[lead:]), []
        for _ in range(self.random.randint(0, max(0, 3 - lead))):
            shape.append(self.draw([n for n in range(1, 40) if rest % n == 0]))
            rest //= shape[-1]
        shape += [rest] * (lead < 4 or rest > 1)
        known = x.known.moved(lambda y: y.reshape(*x.shape[:lead], *shape))
        return self._add(
            "Reshape", [x, [0] * lead + shape], known, x.names[:lead] + (None,) * len(shape)
        )

    def slice(self, x):
        axis = self._axis(x)
        start, step = self.random.randrange(x.shape[axis]), self.draw([1, 2, -1])
        kept = range(start, x.shape[axis] if step > 0 else -1, step)
        ends, names = self._numbers(x, axis, [start], [step * 2**40])
        known = x.known.moved(lambda y: y.take(kept, axis))
        return self._add("Slice", [x, *ends, [axis], [step]], known, names)

    def pad(self, x):
        axis, ends = self._axis(x), (self.draw([0, 1, 3]), self.draw([1, 2]))
        widths = [ends if at == axis else (0, 0) for at in range(len(x.shape))]
        mode = self.draw(["constant"] * 3 + ["edge", "wrap", "reflect"][: x.shape[axis] - 1])
        fill = np.array(self.draw([0, 0, 1]), x.known.dtype)
        known = x.known.moved(lambda y: np.pad(y, widths, mode))
        if mode == "constant":
            given = fill.astype(x.known.middle.dtype)
            known = replace(known, middle=np.pad(x.known.middle, widths, constant_values=given))
        (pads,), names = self._numbers(x, axis, list(ends))
        return self._add("Pad", [x, pads, fill, [axis]], known, names, mode=mode)

    def enlarge(self, x):
        axis, times = self._axis(x), self.draw([2, 3])
        factors = [times if at == axis else 1 for at in range(len(x.shape))]
        if self.random.random() < 0.5:
            known = x.known.moved(lambda y: np.tile(y, factors))
            return self._add("Tile", [x, factors], known, self._resized(x, axis))
        known = x.known.moved(lambda y: y.repeat(times, axis))
        operands = [x, Value("-", None, ()), np.array(factors, "float32")]
        return self._add("Resize", operands, known, self._resized(x, axis))

    def select(self, x):
        axis = self._axis(x)
        flags = self.numbers.random(x.shape[axis]) < 0.6
        flags[-1] = True
        given = self._given(flags, (self.draw([None, f"flags{self.count}"]),))
        known = x.known.moved(lambda y: y.compress(flags, axis))
        names = self._resized(x, axis, by_data=True)
        if self.random.random() < 0.5:
            return self._add("Compress", [x, given], known, names, axis=axis)
        places = self._add("Squeeze", [self._add("NonZero", [given], None), [0]], None)
        return self._add("Gather", [x, places], known, names, axis=axis)

    def scatter(self, x):
        axis = self._axis(x)
        places = self.numbers.permuted(np.indices(x.shape)[axis], axis=axis)
        known = x.known.moved(lambda y: np.take_along_axis(y, places.argsort(axis), axis))
        names = tuple(name and f"places{self.count}.{at}" for at, name in enumerate(x.names))
        return self._add("ScatterElements", [x, self._given(places, names), x], known, axis=axis)

    def top_k(self, x):
        if np.isnan(x.known.middle).any() or np.isinf(x.known.reach).any():
            return None
        axis = self._axis(x)
        k = self.random.randint(1, x.shape[axis])
        middle = np.flip(np.sort(x.known.middle, axis), axis).take(range(k), axis)
        reach = np.broadcast_to(x.known.reach.max(axis, keepdims=True), middle.shape)
        (count,), names = self._numbers(x, axis, [k])
        made = self._add(
            "TopK", [x, count], Bounded(middle, reach, x.known.dtype), names, axis=axis
        )
        self.nodes[-1].output.append(f"{made.name}.places")
        return made

    def unique(self, x):
        if not x.known.is_float and not x.known.reach.any():
            known = Bounded.exactly(np.unique(x.known.middle))
            return self._add("Unique", [x], known, [f"?{self.count}"])

    def branch(self, x):
        """Each side is a step of its own, if the two give one rank and one type."""
        first, is_first, sides = len(self.nodes), self.draw([False, True]), []
        for name in self.draw(STEPS), self.draw(STEPS):
            made = getattr(self, name)(x) or x
            sides.append((made, self._body(first, [], made)))
        if len({(len(y.shape), y.known.dtype) for y, _ in sides}) > 1:
            sides[0] = sides[1]
        (a, then), (b, otherwise) = sides
        pairs = enumerate(zip(a.names, b.names, a.shape, b.shape, strict=True))
        names = [p if (p, m) == (q, n) else f"?{self.count}.{at}" for at, (p, q, m, n) in pairs]
        known, bodies = (
            (a if is_first else b).known,
            {"then_branch": then, "else_branch": otherwise},
        )
        return self._add("If", [self._given(is_first)], known, names, **bodies)

    def loop(self, x):
        y, count, name = self._partner(x), self.draw([0, 1, 3]), self.draw(list(RING))
        at, flag, carried = (replace(x, name=f"{n}{self.count}") for n in ("at", "flag", "old"))
        given = info(at.name, np.array(0)), info(flag.name, np.array(True))
        given += (helper.make_empty_tensor_value_info(carried.name),)
        body, known = (
            self._body(len(self.nodes), given, flag, self._add(name, [carried, y], None)),
            x.known,
        )
        for _ in range(count):
            known = bounded.arithmetic(RING[name], known, y.known)
        operands = [self.draw([self._given, np.array])(count), np.array(True), x]
        return self._add("Loop", operands, known, x.names, body=body)

    def scan(self, x):
        """The largest so far."""
        axis = self._axis(x)
        start = self._add("Gather", [x, np.int64(0)], None, axis=axis)
        old, row = (replace(x, name=f"{n}{self.count}") for n in ("old", "row"))
        first, new = len(self.nodes), self._add("Max", [old, row], None)
        given = [helper.make_empty_tensor_value_info(y.name) for y in (old, row)]
        axes = {"scan_input_axes": [axis], "scan_output_axes": [axis], "num_scan_inputs": 1}
        known = bounded.extreme(lambda y: np.maximum.accumulate(y, axis), x.known)
        made = self._add(
            "Scan", [start, x], known, x.names, body=self._body(first, given, new, new), **axes
        )
        self.nodes[-1].output.insert(0, f"{made.name}.last")
        return made

    def concat(self, x):
        axis, form = self.random.randrange(len(x.shape)), (x.shape, x.names, x.known.dtype)
        alike = [y for y in self.values if (y.shape, y.names, y.known.dtype) == form]
        parts = [x, *self.random.choices(alike, k=self.draw([1, 1, 2, 20]))]
        if len(parts) * x.known.middle.size > MOST_ELEMENTS:
            return None
        joined = (
            np.concatenate([getattr(y.known, half) for y in parts], axis)
            for half in ("middle", "reach")
        )
        return self._add(
            "Concat", parts, Bounded(*joined, x.known.dtype), self._resized(x, axis), axis=axis
        )

    def look_up(self, x):
        """By a hash of the values, which wraps."""
        if x.known.dtype not in ("int32", "int64"):
            return None
        table, factor = self._array([12], "float32"), self._array((), x.known.dtype)
        mixed = self._add(
            "Mul", [x, factor], bounded.arithmetic(np.multiply, x.known, Bounded.exactly(factor))
        )
        at = self._add("Mod", [mixed, np.array(12, x.known.dtype)], None)
        known = Bounded(table.astype("float64")[mixed.known.middle % 12], x.known.reach, "float32")
        return self._add("Gather", [table, at], known, x.names)


ELEMENTWISE = (
    ["function"] * 4 + ["arithmetic"] * 4 + ["limit", "divide", "divide", "choose", "cast"]
)
STEPS = [name for name in vars(Graph) if name[0] != "_" and name != "model"]
STEPS += [*ELEMENTWISE, "convolve", "convolve", "matmul", "attention"]


def steps_of(seed):
    """One graph in ten is a long chain of element-wise operators."""
    draw = random.Random(-seed)
    if seed % 10 == 3:
        names = draw.choices(ELEMENTWISE, k=draw.choice([20, 40, 120]))
    else:
        names = draw.choices(STEPS, k=draw.randint(2, 16))
    return [(name, draw.randrange(2**32)) for name in names]


def shrunk(steps, fails):
    """Fewer of them, for which it still fails."""
    run = len(steps) // 2
    while run:
        trials = (steps[:at] + steps[at + run :] for at in range(0, len(steps), run))
        steps, run = next(((x, run) for x in trials if fails(x)), (steps, run // 2))
    return steps
