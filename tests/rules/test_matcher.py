import numpy as np
import pytest
from support.small_models import floats, only_block, relax_model, roles, run, small_integers
from tvm import relax
from tvm.relax import op

import tensorize

SIZES = {"m": 64, "k": 96, "n": 80}


def gemm(target, sizes=SIZES, **options):
    return only_block("mk,kn->mn", target, sizes=sizes, **options)


@pytest.mark.parametrize(
    ("target", "dtype", "instruction", "status"),
    [
        ("x86:avx2", "float32", "avx2.fma.m1n8k1.f32.f32", "matched"),
        ("x86:avx2", "float16", "avx2.fma.m1n8k1.f32.f32", "matched"),
        ("x86:avx2", "A=uint8,B=int8", "avx2.madd.m1n8k2.u8s8.s32", "matched"),
        ("x86:avx2", "float64", None, "unmatched"),
        ("x86:alderlake", "A=uint8,B=int8", "avx2.vnni.m1n8k4.u8s8.s32", "matched"),
        ("x86:cascadelake", "A=int8,B=uint8", "avx512.vnni.m1n16k4.u8s8.s32", "matched"),
        ("x86:cascadelake", "int8", "avx512.vnni.m1n16k2.s8s8.s32", "matched"),
        ("x86:cascadelake", "bfloat16", "avx512.fma.m1n16k1.f32.f32", "unmatched"),
        ("x86:znver4", "bfloat16", "avx512.dot.m1n16k2.bf16.f32", "matched"),
        ("x86:sapphirerapids", "bfloat16", "amx.m16n16k32.bf16.f32", "matched"),
        ("x86:sapphirerapids", "uint8", "amx.m16n16k64.u8u8.s32", "matched"),
        ("x86:sapphirerapids", "float32", "avx512.fma.m1n16k1.f32.f32", "unmatched"),
        ("x86:sapphirerapids", "float16", "avx512.fma.m1n16k1.f32.f32", "unmatched"),
    ],
)
def test_the_strongest_exact_instruction_is_chosen(target, dtype, instruction, status):
    block = gemm(target, dtype=dtype)
    assert (block.instruction, block.status) == (instruction, status)
    assert (block.reason is None) == (status == "matched")


@pytest.mark.parametrize("target", ["x86:znver4", "x86:sapphirerapids"])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        (SIZES, {}),
        (SIZES, {"precision": "fp16"}),
        (SIZES, {"precision": "bf16", "instruction": "none"}),
        (SIZES, {"precision": "bf16", "instruction": "avx512.fma.m1n16k1.f32.f32"}),
    ],
)
def test_the_suggested_flags_make_the_block_match(target, sizes, options):
    flag, value = gemm(target, sizes, **options).reason.fix.split()
    assert gemm(target, sizes, **options | {flag.removeprefix("--"): value}).status == "matched"


def test_no_fix_is_offered_where_none_works():
    assert gemm("x86:cascadelake").reason.fix is None
    assert gemm("x86:sapphirerapids", SIZES | {"m": 1}).reason.fix is None
    exempt = gemm("x86:sapphirerapids", precision="bf16", keep_precision="*")
    assert (exempt.unit, exempt.reason.fix) == ("vector", None)
    assert "--keep-precision" in exempt.reason.message


def test_one_row_is_unprofitable_on_a_matrix_unit_unless_forced():
    thin = SIZES | {"m": 1}
    assert gemm("x86:sapphirerapids", thin, dtype="bfloat16").status == "unprofitable"
    forced = gemm("x86:sapphirerapids", thin, dtype="bfloat16", instruction="amx")
    assert (forced.status, forced.utilization) == ("matched", 1 / 16)


def test_an_instruction_that_the_chip_lacks_is_refused():
    with pytest.raises(tensorize.TensorizeError, match=r"x86:avx2 has no amx.*--target"):
        gemm("x86:avx2", instruction="amx")


def test_roles_come_from_the_indices_and_not_from_their_order():
    sizes = {"b": 3, "h": 5, "q": 7, "k": 32, "d": 11}
    block = only_block("dqhb,bdhk->hqbk", "x86:avx2", sizes=sizes)
    assert roles(block) == {"batch": 15, "m": 7, "n": 32, "k": 11}


def test_an_index_of_one_operand_alone_is_summed_first():
    sizes = {"m": 8, "k": 16, "j": 5, "n": 24}
    assert only_block("mkj,kn->mn", "x86:avx2", sizes=sizes).macs == 8 * 16 * 24
    a, b = small_integers((8, 16, 5)), small_integers((16, 24))
    got = tensorize.compile("mkj,kn->mn", sizes=sizes).run({"A": a, "B": b})["out"]
    np.testing.assert_array_equal(got, a.sum(2) @ b)


def conv_block(call, x, w):
    return only_block(relax_model(lambda _, x: call(x, relax.const(w)), {"x": x}), "x86:avx2")


def test_a_grouped_convolution_has_its_groups_as_batch():
    block = conv_block(
        lambda x, w: op.nn.conv2d(x, w, groups=4), floats(1, 32, 9, 9), floats(64, 8, 3, 3)
    )
    assert roles(block) == {"batch": 4, "m": 49, "n": 16, "k": 72}
    assert block.status == "matched"


def test_a_depthwise_convolution_is_left_to_plain_code():
    block = conv_block(
        lambda x, w: op.nn.conv2d(x, w, groups=32), floats(1, 32, 9, 9), floats(32, 1, 3, 3)
    )
    assert (block.status, block.macs) == ("unprofitable", 32 * 49 * 9)


@pytest.mark.parametrize(
    ("size", "stride", "dilation", "groups"),
    [(3, 2, 1, 1), (4, 2, 1, 2), (2, 3, 1, 1), (1, 2, 1, 1), (5, 3, 1, 1), (3, 1, 1, 1)],
)
def test_a_transposed_convolution_multiplies_no_stuffed_zero(size, stride, dilation, groups):
    x, w = small_integers((2, 6, 5, 4)), small_integers((6, 8, size, size))

    def call(x, w):
        return op.nn.conv2d_transpose(x, w, stride, dilation=dilation, groups=groups)

    block = conv_block(call, x, w)
    assert block.status == "matched"
    if stride > 1:
        assert block.macs == x.size * 8 * size * size
    wanted = np.zeros((2, groups, 8, 4 * stride + size, 3 * stride + size))
    for r, s in np.ndindex(size, size):
        taps = w[..., r, s].reshape(groups, -1, 8)
        part = np.einsum("ngcyx,gcf->ngfyx", x.reshape(2, groups, -1, 5, 4), taps)
        wanted[..., r::stride, s::stride][..., :5, :4] += part
    got = run(lambda _, x: call(x, relax.const(w)), {"x": x})
    np.testing.assert_array_equal(got, wanted.reshape(got.shape))


def test_a_variance_is_no_contraction():
    scale = relax.const(floats(64))
    model = relax_model(lambda _, x: op.nn.layer_norm(x, scale, scale, -1), {"x": floats(4, 64)})
    assert tensorize.check(model).blocks == []


@pytest.mark.parametrize("sizes", [{"m": 0}, {"k": 0}, {"n": 0}, {"m": 1, "k": 1, "n": 1}])
def test_extents_of_zero_and_one(sizes):
    m, k, n = (SIZES | sizes).values()
    a, b = small_integers((m, k)), small_integers((k, n))
    np.testing.assert_array_equal(run(lambda _, a, b: op.matmul(a, b), {"a": a, "b": b}), a @ b)


def test_an_exemption_that_matches_nothing_is_refused():
    with pytest.raises(tensorize.TensorizeError, match=r"'ouf' matches no contraction.*'out'"):
        gemm("x86:znver4", precision="bf16", keep_precision="ouf")
