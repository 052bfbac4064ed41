import copy
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from support.onnx_graphs import floats, single
from support.ring_kernels import SMALL, Built
from support.simt_kernels import Product, target
from support.small_models import prepare, small_integers

import tensorize
from tensorize.emulate.simt.device import KernelFault
from tensorize.intrin.nvidia.wgmma import INSTRUCTIONS
from tensorize.intrin.registry import instruction
from tensorize.support.errors import TensorizeError
from tensorize.targets.cuda import tools
from tensorize.targets.cuda.assemble import assemble
from tensorize.targets.cuda.target import CudaTarget

pytestmark = pytest.mark.filterwarnings("error:.*ptxas says")
SHARED = {"consumers": 2, "alternate": 0, "rows": 64}
ALTERNATE = {"consumers": 2, "alternate": 1}


def product(n, types, shape, *arguments, **options):
    k = {"f16": 16, "bf16": 16, "tf32": 8}.get(types, 32)
    total = "s32" if types[0] in "su" else "f32"
    return Product(instruction(f"wgmma.m64n{n}k{k}.{types}.{total}"), shape, *arguments, **options)


def test_aligned_ragged_and_transposed_products_are_exact_and_at_full_speed():
    built = Built(
        [
            (product(256, "f16", (256, 512, 320)), SHARED | {"depth": 4, "slots": 4}),
            (product(96, "f16", (203, 200, 136), "mk,kn,mn", batch=2), ALTERNATE | {"rows": 128}),
            (product(64, "bf16", (136, 72, 75), "km,kn,nm"), SHARED | {"depth": 2, "slots": 2}),
            (product(24, "f16", (72, 56, 40), "km,kn,mn"), {"consumers": 1, "depth": 1}),
            (product(128, "f16", (70, 131, 296), "mk,kn,mn", "b"), {"depth": 8}),
            (product(64, "tf32", (132, 70, 100), "km,nk,mn"), SHARED),
            (product(48, "u8s8", (130, 100, 400)), ALTERNATE | {"rows": 64, "slots": 3}),
            (product(128, "e4m3e5m2", (129, 130, 272)), SHARED | {"depth": 4}),
        ]
    )
    built.assert_at_full_speed()
    assert built.assert_exact().executed["wgmma.m64n256k16.f16.f32"] == 4 * 2 * 20


def test_the_ring_runs_on_from_tile_to_tile():
    """Tiles of fewer slots than the ring has, and of a count that does not divide it."""
    cases = [
        (product(16, "f16", (64 * 5, 16 * 2 + 8, k)), form | {"rows": 64, "depth": 1, "slots": 3})
        for k in (16, 32, 80)
        for form in (SHARED, ALTERNATE)
    ]
    Built(cases).assert_exact()


def test_the_default_for_a_large_product_is_the_usual_tile_and_keeps_a_group_in_flight():
    large = product(256, "f16", (4096, 4096, 4096))
    built = Built([(large, SHARED | {"depth": 4, "slots": 4})], target("h100"))
    built.assert_at_full_speed()
    (facts,), text = built.artifact.plan.facts["kernels"].values(), built.machine_code["k0"]
    assert (facts["grid"][0], facts["block"][0], facts["registers"]) == (132, 384, 168)
    assert "USETMAXREG" in text and "DEPBAR.LE gsb0, 0x1" in text and "STG.E.128" in text
    assert "BRA.U.ANY" not in text  # a loop over the lanes around each copy
    program = prepare(single("MatMul", *[floats(4096, 4096, dtype="float16")] * 2)[0], "h100")
    best = program.target.space(program.kernels[0]).default
    assert best.items() >= (SHARED | {"columns": 256, "relay": 1, "cluster": 2}).items()


@pytest.fixture(scope="module")
def clustered():
    forms = SHARED | {"depth": 2, "slots": 2}, ALTERNATE | {"rows": 64, "depth": 4, "slots": 3}
    return Built(
        [
            (product(64, "f16", (500, 152, 200), order), form | {"cluster": 2})
            for order, form in zip(("mk,nk,mn", "mk,kn,mn"), forms, strict=True)
        ],
        CudaTarget(SMALL.architecture._replace(processors=5)),
    )


def test_the_blocks_of_a_cluster_share_b(clustered):
    assert all("MULTICAST" in x for x in clustered.machine_code.values())
    assert [x["grid"][0] for x in clustered.artifact.plan.facts["kernels"].values()] == [4, 4]
    clustered.assert_at_full_speed()
    clustered.assert_exact()


def test_a_block_waits_until_the_others_barriers_exist(clustered):
    edited = clustered.edited(r"  cluster_barrier\(\);", "__syncthreads();")
    with pytest.raises(KernelFault):
        clustered.assert_exact(edited)


def test_tma_stores_results_of_16_bits_up_to_their_edges():
    a, b, bias = (small_integers(x, "float16") for x in ((650, 232), (232, 616), (616,)))
    proto, inputs = single("Gemm", a, b, bias)
    compiled = tensorize.compile(proto, "h100")
    assert b".global.shared::cta.bulk_group" in compiled._artifact.files["kernels0.ptx"]
    expected = (a.astype("float32") @ b + bias).astype("float16")
    np.testing.assert_array_equal(compiled.run(inputs)["y0"], expected)


@pytest.fixture(scope="module")
def small():
    return Built(
        [(product(128, "f16", (256, 256, 256), "mk,kn,mn"), SHARED | {"depth": 4, "slots": 2})]
    )


def test_a_serialised_kernel_would_be_noticed(small):
    source = small.artifact.files["kernels0.cu"].decode()
    assert not assemble(source, "sm_90a", tools.nvcc()).warnings
    # A sum is read while the products that write it are under way.
    peeking = re.sub(r"(wgmma_\w+\(\(&\((\w+)\[0\].*;)", r"\1 \2[0] += 1;", source)
    assert "serialized" in assemble(peeking, "sm_90a", tools.nvcc()).warnings[0]


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        pytest.param("0x40000040000", "0x40000020000", id="stride"),
        pytest.param("0x40000040000", "0x80000040000", id="swizzle"),
        pytest.param("0x4000004002000000", "0x4000004001000000", id="leading offset"),
        pytest.param(r"fence\.mbarrier_init[^;]*;", "", id="no fence after init"),
        pytest.param(
            r"wait_group\.sync\.aligned 1", "wait_group.sync.aligned 2", id="early release"
        ),
    ],
)
def test_a_corrupted_kernel_fails(small, pattern, replacement):
    with pytest.raises((AssertionError, KernelFault), match=r"not equal|k0"):
        small.assert_exact(small.edited(pattern, replacement))


def test_a_corrupted_tensor_map_fails(small):
    small.assert_exact()
    facts = copy.deepcopy(small.artifact.plan.facts)
    facts["kernels"]["k0"]["tensor_maps"][0]["strides"][0] //= 2
    with pytest.raises((AssertionError, TensorizeError)):
        small.assert_exact(replace(small.artifact, plan=replace(small.artifact.plan, facts=facts)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_drawn_products_and_configurations(seed):
    draw, cases = random.Random(seed), []
    while len(cases) < 16:
        record = draw.choice(INSTRUCTIONS)
        orders = [draw.choice(x) for x in (("mk", "km"), ("nk", "kn"), ("mn", "mn", "nm"))]
        shape = [draw.randint(1, 20) * 16 - draw.choice((0, 0, 3, 8)) for _ in "mnk"]
        drawn = Product(record, shape, ",".join(orders), draw.choice(["", "b"]), draw.randint(1, 2))
        try:
            space = SMALL.space(drawn.kernel)
        except TensorizeError:
            continue
        if config := space.normalise({x: draw.choice(y) for x, y in space.knobs.items()}):
            cases.append((drawn, config))
    built = Built(cases)
    built.assert_at_full_speed(most_spilled=32)  # the space only estimates registers
    built.assert_exact()
