"""The three main loops, emulated lane by lane on Intel's chips."""

import random
import re

import numpy as np
import pytest
from support.intel_kernels import (
    LOOPS,
    Emulated,
    assert_exact,
    contraction,
    dpas,
    generate,
    source_of,
)
from support.simt_kernels import Product
from support.small_models import small_integers

from tensorize.emulate.simt.device import KernelFault
from tensorize.emulate.simt.opencl.translate import USUAL_EXTENSIONS
from tensorize.targets.intel.assemble import NEWER_EXTENSIONS
from tensorize.targets.parse import parse_target

ORDERS = ("mk,kn,mn", "mk,nk,mn", "km,kn,nm", "km,nk,mn")
# Several warps each way, and several tiles along k.
SEVERAL = {"tile_m": 16, "tile_n": 16, "warps_m": 2, "warps_n": 2, "warps_k": 1, "steps": 2}
CONVOLUTION = "O[y,x,f] += I[2*y+r,2*x+s,c] * W[f,r,s,c]"
CONVOLUTION_SIZES = {"y": 5, "x": 6, "f": 20, "r": 3, "s": 3, "c": 8}


@pytest.mark.parametrize("chip", ["pvc", "dg2"])
@pytest.mark.parametrize("loop", LOOPS)
def test_each_loop_is_exact(chip, loop):
    half, byte = dpas(chip, "float16"), dpas(chip, "uint8", "int8")
    choices = SEVERAL | {"loop": loop, "producers": 4}
    cases = [
        (Product(half, (40, 72, 168), ORDERS[0], batch=2), choices | {"stages": 3}),
        (Product(half, (37, 45, 131), ORDERS[2]), choices | {"stages": 2}),
        (Product(half, (33, 41, 136), ORDERS[1], constant="b", batch=2), choices | {"stages": 4}),
        (Product(byte, (35, 80, 208), ORDERS[0]), choices | {"warps_k": 2}),
        (Product(byte, (35, 33, 144), ORDERS[1], constant="a"), choices),
    ]
    assert_exact(cases, chip)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["pvc", "dg2"])
def test_drawn_configurations_are_exact(chip):
    draw, target, cases = random.Random(chip), parse_target(chip), []
    while len(cases) < 36:
        record = draw.choice(target.chip.instructions)
        unit = draw.choice([1, 16])
        shape = [max(draw.randrange(x) // unit, 2) * unit for x in (90, 120, 9 * record.shape.k)]
        constant, batch = draw.choice(["", "", "a", "b"]), draw.choice([1, 2])
        product = Product(record, shape, draw.choice(ORDERS), constant, batch)
        space = target.space(product.kernel)
        config = {name: draw.choice(values) for name, values in space.knobs.items()}
        if config := space.normalise(config | {"loop": LOOPS[len(cases) % 3]}):
            assert space.normalise(config) == config
            assert len(space.features(config)) == len(space.features(space.default))
            cases.append((product, config))
    assert_exact(cases, chip)


@pytest.mark.parametrize("newer", [(), NEWER_EXTENSIONS])
def test_block_reads_give_the_same_under_both_their_names(newer):
    choices = SEVERAL | {"loop": "direct", "stages": 2}
    cases = [
        (Product(dpas("pvc", dtype), (24, 80, 144), order), choices)
        for dtype, order in [("bfloat16", ORDERS[0]), ("int8", ORDERS[0]), ("int8", ORDERS[1])]
    ]
    cases.append((Product(dpas("pvc", "tf32"), (24, 40, 40), constant="ab"), choices))
    source = assert_exact(cases, "bmg", extensions=(*USUAL_EXTENSIONS, *newer))
    used = set(re.findall(r"2d_block_(\w+)\(", source))
    assert len(used) == 5, used  # rows, columns, two interleavings, and the prefetch


@pytest.mark.parametrize("loop", LOOPS)
def test_each_loop_can_gather(loop):
    kernel = contraction("pvc", CONVOLUTION, sizes=CONVOLUTION_SIZES, dtype="float16")
    image, filters = (
        small_integers((11, 13, 8), "float16"),
        small_integers((20, 3, 3, 8), "float16"),
    )
    inputs = {image.size: image, filters.size: filters}
    ordered = [inputs[int(x.ty.shape[0])].reshape(-1) for x in kernel.parameters[:-1]]
    result, _ = Emulated([generate(kernel, "pvc", loop)], "pvc").run(0, kernel, ordered)
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (0, 1))[::2, ::2]
    expected = np.einsum("yxcrs,frsc->yxf", windows, filters, dtype="float32")
    np.testing.assert_array_equal(result, expected.reshape(-1))


@pytest.mark.parametrize(
    ("chip", "workload", "options", "loop"),
    [
        ("pvc", "mk,kn->mn", {}, "direct"),
        ("pvc", "mk,nk->mn", {}, "direct"),
        ("dg2", "mk,nk->mn", {}, "direct"),
        ("dg2", "mk,kn->mn", {}, "pipeline"),  # only the 2D load puts B in VNNI order
        ("pvc", "km,kn->mn", {}, "pipeline"),
        ("pvc", "mk,kn->mn", {"dtype": "float32", "precision": "fp16"}, "pipeline"),
        ("pvc", "mk,kn->mn", {"dtype": "A=float16,B=int8"}, "pipeline"),
        ("pvc", CONVOLUTION, {"sizes": CONVOLUTION_SIZES}, "pipeline"),
    ],
)
def test_only_what_is_converted_reordered_or_gathered_is_staged(chip, workload, options, loop):
    options = {"sizes": dict.fromkeys("mnk", 256), "dtype": "float16"} | options
    space = parse_target(chip).space(contraction(chip, workload, **options))
    assert space.default["loop"] == loop
    assert space.normalise(space.default) == space.default


def test_a_constant_b_is_packed_in_vnni_order():
    product = Product(dpas("pvc", "float16"), (8, 16, 16), "mk,kn,mn", constant="b")
    code = generate(product.kernel, "pvc")
    (packer,) = (x for x in code.arguments if not isinstance(x, int))
    packed, b = np.zeros(packer.nbytes, np.uint8), np.arange(256, dtype="float16")
    packer.pack({product.kernel.parameters[1]: b}, packed)
    vnni = b.reshape(8, 2, 16).transpose(0, 2, 1)  # [k / 2, n, k % 2]
    np.testing.assert_array_equal(packed.view("float16"), vnni.reshape(-1))


def test_the_direct_loop_has_no_local_memory_and_no_barrier():
    kernel = Product(dpas("pvc", "float16"), (64, 64, 256)).kernel
    source = source_of([generate(kernel, "pvc", "direct", **SEVERAL)])
    assert "__local" not in source and "barrier" not in source


@pytest.mark.parametrize("loop", ["pipeline", "producers"])
@pytest.mark.parametrize("stages", [2, 3])
def test_the_barrier_of_a_staged_loop_is_needed(loop, stages):
    def without_last_barrier(source):
        before, _, after = source.rpartition("barrier(CLK_LOCAL_MEM_FENCE);")
        return before + after

    product = Product(dpas("pvc", "float16"), (32, 32, 256))
    code = generate(product.kernel, "pvc", loop, **SEVERAL, stages=stages)
    with pytest.raises(KernelFault) as fault:
        Emulated([code], "pvc", without_last_barrier).run(0, product.kernel, product.inputs)
    assert fault.value.kind in ("race", "unwritten")
