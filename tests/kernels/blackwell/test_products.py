import random
import re

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support.onnx_graphs import Fixed, floats, single
from support.ring_kernels import Built
from support.simt_kernels import Product
from support.small_models import small_integers

import tensorize
from tensorize.emulate.simt.device import KernelFault
from tensorize.intrin.nvidia.tcgen05 import INSTRUCTIONS
from tensorize.intrin.registry import instruction
from tensorize.runtime.model import artifact_of
from tensorize.support.errors import TensorizeError
from tensorize.targets.cuda.chips import CATALOG
from tensorize.targets.cuda.target import CudaTarget

# With so few processors, even a small product gives each block several tiles.
SMALL = CudaTarget(CATALOG.find("sm_100")._replace(processors=3))
ALONE, PAIR = {"cluster": 1}, {"cluster": 2}


def product(n, types, shape, *arguments, **options):
    k = {"f16": 16, "bf16": 16, "tf32": 8}.get(types, 32)
    name = f"tcgen05.m128n{n}k{k}.{types}.{'s32' if types[0] in 'su' else 'f32'}"
    return Product(instruction(name), shape, *arguments, **options)


def test_aligned_ragged_and_transposed_products_are_exact():
    built = Built(
        [
            (product(256, "f16", (256, 512, 320)), PAIR | {"depth": 4, "slots": 4}),
            (product(96, "f16", (403, 200, 136), "mk,kn,mn", batch=2), PAIR | {"consumers": 1}),
            (product(64, "bf16", (136, 72, 75), "km,kn,nm"), ALONE | {"depth": 2, "slots": 2}),
            (product(16, "f16", (700, 56, 40), "mk,kn,mn"), ALONE | {"depth": 1, "slots": 2}),
            (product(128, "f16", (70, 131, 296), "mk,kn,mn", "b"), {"depth": 8, "consumers": 2}),
            (product(64, "tf32", (132, 70, 100), "km,nk,mn"), PAIR),
            (product(160, "u8s8", (530, 300, 400)), ALONE | {"slots": 3}),
            (product(128, "e4m3e5m2", (144, 130, 272), "km,nk,mn"), ALONE),
        ],
        SMALL,
    )
    built.assert_at_full_speed()
    assert ".2CTA" in built.machine_code["k0"]
    assert built.assert_exact().executed["tcgen05.m128n256k16.f16.f32"] == 2 * 2 * 20


def test_a_large_product_takes_pairs_and_the_widest_tile_by_default(tmp_path):
    proto, _ = single("MatMul", *[floats(4096, 4096, dtype="float16")] * 2)
    plan = artifact_of(tensorize.compile(proto, "b200", emit=tmp_path)).plan
    (facts,), text = plan.facts["kernels"].values(), (tmp_path / "kernels0.s").read_text()
    assert plan.instructions == ("tcgen05.m128n256k16.f16.f32",)
    assert (plan.facts["chip"], facts["grid"][0], facts["spill_bytes"]) == ("sm_100a", 148, 0)
    assert all(x in text for x in ("UTCHMMA.2CTA", "UTMALDG", "UTMASTG", "LDTM"))


@pytest.mark.parametrize("chip", ["b200", "b300", "thor"])
def test_tma_stores_results_of_16_bits_up_to_their_edges(chip):
    a, b, bias = (small_integers(x, "float16") for x in ((650, 232), (232, 616), (616,)))
    proto, inputs = single("Gemm", a, b, bias)
    compiled = tensorize.compile(proto, chip, instruction="tcgen05")
    assert artifact_of(compiled).plan.instructions[0].startswith("tcgen05")
    expected = (a.astype("float32") @ b + bias).astype("float16")
    np.testing.assert_array_equal(compiled.run(inputs)["y0"], expected)


def test_float32_is_converted_into_tensor_memory():
    proto, inputs = single("MatMul", small_integers((500, 200)), Fixed(small_integers((200, 96))))
    compiled = tensorize.compile(proto, "b200", precision="fp16", instruction="tcgen05")
    assert b"tcgen05.st" in artifact_of(compiled).files["kernels0.ptx"]
    (expected,) = ReferenceEvaluator(proto).run(None, inputs)
    np.testing.assert_array_equal(compiled.run(inputs)["y0"], expected)


def test_a_b300_multiplies_integers_by_mma():
    with pytest.raises(TensorizeError, match="tcgen05-i8"):
        tensorize.check("gemm20", "b300", instruction="tcgen05.m128n64k32.s8s8.s32")


@pytest.fixture(scope="module")
def small():
    forms = ("f16", "mk,kn,mn"), ("tf32", "km,nk,mn")
    choices = PAIR | {"depth": 2, "slots": 2}
    return Built([(product(64, x, (256, 256, 128), order), choices) for x, order in forms], SMALL)


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        pytest.param(r"tcgen05\.wait::ld[^;]*;", "", id="no wait for a load"),
        pytest.param(r"tcgen05\.wait::st[^;]*;", "", id="no wait for a store"),
        pytest.param(r"  cluster_barrier\(\);", "__syncthreads();", id="pair does not meet"),
        pytest.param(r"  free_\d+_2\(.*;", "", id="memory is kept"),
        pytest.param(r"\(unsigned short\)3", "(unsigned short)1", id="one block is told"),
        pytest.param(r"0x1011", "0x1010", id="B is not turned"),
    ],
)
def test_a_corrupted_kernel_fails(small, pattern, replacement):
    edited = small.edited(pattern, replacement)
    with pytest.raises((AssertionError, KernelFault), match=r"not equal|k\d"):
        small.assert_exact(edited)


def test_each_wait_for_a_barrier_is_needed(small):
    small.assert_exact()
    source = small.artifact.files["kernels0.cu"].decode()
    for wait in set(re.findall(r"  await_phase\(.*;", source)):
        edited = small.edited(re.escape(wait), "")
        with pytest.raises(KernelFault):
            small.assert_exact(edited)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_drawn_products_and_configurations(seed):
    draw, cases = random.Random(seed), []
    while len(cases) < 16:
        record = draw.choice([x for x in INSTRUCTIONS if not x.further])
        orders = [draw.choice(x) for x in (("mk", "km"), ("nk", "kn"), ("mn", "mn", "nm"))]
        shape = [draw.randint(1, 30) * 16 - draw.choice((0, 0, 3, 8)) for _ in "mnk"]
        drawn = Product(record, shape, ",".join(orders), draw.choice(["", "b"]), draw.randint(1, 2))
        try:
            space = SMALL.space(drawn.kernel)
        except TensorizeError:
            continue
        if config := space.normalise({x: draw.choice(y) for x, y in space.knobs.items()}):
            cases.append((drawn, config))
    built = Built(cases, SMALL)
    built.assert_at_full_speed()
    built.assert_exact()
