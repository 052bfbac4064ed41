"""Matrix products built by hand for the SIMT kernels, apart from the front ends and the matcher."""

import numpy as np
from support.cuda_kernels import CudaProgram
from tvm import tirx

from tensorize.graph.ir import Combiner, Origin, Reduction, Stage
from tensorize.graph.mapping import Mapping, Roles
from tensorize.kernels.kernel import Kernel, Scratch
from tensorize.targets.cuda.chips import CATALOG
from tensorize.targets.cuda.source import cuda_source, lower
from tensorize.targets.cuda.target import CudaTarget
from tensorize.tir.expressions import Axis, bytes_of, cast, dtype_of, load, new_buffer
from tensorize.tir.storage import loaded, storage_type


def target(chip):
    return CudaTarget(CATALOG.find(chip))


class Product:
    """`out = A @ B + bias` on small integers, so that the answer is exact.

    `order` names each tensor's axes as they lie in memory; `constant` the operands to pack.
    """

    def __init__(self, instruction, shape, order="mk,nk,mn", constant="", batch=1, dtype=None):
        extents = dict(zip("bmnk", (batch, *shape), strict=True))
        axes = {name: Axis.new(name, extent) for name, extent in extents.items()}
        records = (instruction.a, instruction.b, instruction.c) if instruction else ()
        types = [x.staged_dtype for x in records] or [dtype] * 3
        orders = ["b" + x for x in order.split(",")]
        random = np.random.default_rng(0)

        def tensor(letters, dtype, name):
            low = 0 if dtype.startswith("uint") else -7
            values = random.integers(low, 8, [extents[x] for x in letters])
            buffer = new_buffer([values.size], storage_type(dtype), name)
            position = sum(
                axes[x].var * (stride // values.itemsize)
                for x, stride in zip(letters, values.strides, strict=True)
            )
            bits = values.astype(dtype).reshape(-1).view(storage_type(dtype))
            return values, bits, load(buffer, [position])

        a, b, out = map(tensor, orders, types, ("A", "B", "out"))
        bias = tensor("n", types[2], "bias")
        left, right = (cast(types[2], loaded(x[2], t)) for x, t in zip((a, b), types, strict=False))
        total = tirx.Var("total", types[2])
        reduction = Reduction(Combiner.SUM, (axes["k"],), tirx.Mul(left, right), total, Origin("x"))
        spatial = tuple(axes[x] for x in "bmn")
        stage = Stage(
            out[2].source, tuple(out[2].indices), spatial, total + bias[2], "x", reduction
        )
        parameters = tuple(x[2].source for x in (a, b, bias, out))
        self.kernel = Kernel(
            (stage,),
            parameters,
            frozenset(parameters["ab".index(x)] for x in constant),
            Mapping(Roles(*((axes[x],) for x in "bmnk")), instruction),
        )
        self.label = f"{getattr(instruction, 'name', dtype)} {batch}x{shape} {order} {constant}"
        self.inputs = [x[1] for x in (a, b, bias)]
        self._orders, self._values, self._dtype = orders, (a[0], b[0], bias[0]), types[2]

    @property
    def expected(self):
        (a, b, bias), (left, right, out) = self._values, self._orders
        sums = np.einsum(f"{left},{right}->bmn", a, b) + bias
        return np.einsum(f"bmn->{out}", sums).astype(self._dtype).reshape(-1)


def generate(product, chip, **choices):
    """The code for the default configuration, changed by `choices`."""
    space = target(chip).space(product.kernel)
    config = space.normalise({**space.default, **choices})
    assert config is not None, choices
    return target(chip).generate(product.kernel, config)


class Emulated:
    """Several kernels in one source, since compiling it is what takes time."""

    def __init__(self, codes, chip, edit=lambda source: source):
        self.codes = list(codes)
        self.functions = [lower(f"k{i}", x.function, chip) for i, x in enumerate(self.codes)]
        self.source = edit(cuda_source(self.functions, chip))
        self.program = CudaProgram(self.source, CATALOG.find(chip).capability)

    def run(self, number, kernel, inputs, **options):
        """The kernel's last parameter, which starts poisoned, and the emulator's counts."""
        last = kernel.parameters[-1]
        arrays = [*inputs, np.full(bytes_of(last), 0xFF, np.uint8).view(dtype_of(last))]
        constants = {
            x: a for x, a in zip(kernel.parameters, arrays, strict=True) if x in kernel.constants
        }
        arguments = []
        for argument in self.codes[number].arguments:
            if isinstance(argument, int):
                arguments.append(arrays[argument])
                continue
            arguments.append(np.zeros(argument.nbytes, np.uint8))
            if not isinstance(argument, Scratch):
                argument.pack(constants, arguments[-1])
        function = self.functions[number]
        sizes = function.grid, function.block, function.shared_bytes
        return arrays[-1], self.program.launch(function.symbol, *sizes, arguments, **options)


def assert_exact(cases, chip):
    """Each case is a product and its choices. Returns the emulator's counts for each."""
    emulated = Emulated([generate(product, chip, **choices) for product, choices in cases], chip)
    every = []
    for number, (product, choices) in enumerate(cases):
        result, counts = emulated.run(number, product.kernel, product.inputs)
        np.testing.assert_array_equal(result, product.expected, f"{product.label} {choices}")
        every.append(counts)
    return every
