"""SME kernels under QEMU: one binary at every vector length, between guard pages."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest
from support.arm_code import (
    assert_right_at_every_length,
    instructions_in,
    listing,
    main_loop,
    mnemonics,
    run_at,
)
from support.small_models import prepare, relax_model, small_integers
from tvm import relax, te

from tensorize.compiler.build import build
from tensorize.graph.policy import Policy
from tensorize.intrin import registry
from tensorize.intrin.arm.za import TooManyTilesError
from tensorize.kernels.key import contraction_key

SHAPES = [(1, 1, 2), (1, 5, 3), (2, 3, 4), (7, 1, 5), (3, 17, 7), (17, 13, 37), (131, 137, 9)]
SQUARE = "m=256,n=256,k=256"


def products(cases, total, epilogue=None):
    """A model with one output for each (a, b) of `[m, k]` and `[k, n]`, and its inputs."""
    inputs = {
        f"{x}{at}": y for at, pair in enumerate(cases) for x, y in zip("ab", pair, strict=True)
    }

    def product(a, b):
        k = te.reduce_axis((0, a.shape[1]))
        return te.compute(
            (a.shape[0], b.shape[1]),
            lambda i, j: te.sum(a[i, k].astype(total) * b[k, j].astype(total), k),
        )

    def body(builder, *xs):
        return relax.Tuple(
            [builder.emit_te(product, *xs[at : at + 2]) for at in range(0, len(xs), 2)]
        )

    return relax_model(body, inputs), inputs


def drawn(shape, dtype, seed):
    """Integers take their whole range, which tells the signs apart."""
    if "int" not in dtype:
        return small_integers(shape, dtype, seed)
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def built(model, target="aarch64:sme2", changes=(), instruction="sme", **options):
    """`changes` are made to the default configuration of each kernel in turn."""
    program = prepare(model, target, Policy("keep", (), instruction), **options)
    configs = {}
    for kernel, change in zip((x for x in program.kernels if x.mapping), changes, strict=False):
        space = program.target.space(kernel)
        config = space.normalise({**space.default, **change})
        assert config is not None and change.items() <= config.items()
        configs[contraction_key(kernel)] = [config]
    return build(program, configs, emit=True)


@pytest.mark.parametrize(
    ("record", "target"),
    [
        pytest.param(x, f"aarch64:{chip}", marks=marks, id=f"{x.name}-{chip}")
        for x in registry.select("sme")
        for chip, marks in {"sme2": (), "sme": pytest.mark.slow}.items()
        if chip == "sme2" or "sme2" not in x.needs
    ],
)
def test_every_instruction_equals_numpy_at_every_length(record, target):
    cases = [
        (drawn((m, k), record.a.dtype, 1), drawn((k, n), record.b.dtype, 2)) for m, n, k in SHAPES
    ]
    model, inputs = products(cases, record.c.dtype)
    artifact, files = built(model, target, instruction=record.name)
    assert artifact.plan.instructions == (record.name,)
    texts = [text.decode() for name, text in files.items() if re.match(r"contraction.*\.s", name)]
    assert len(texts) == len(SHAPES) and all(re.search(record.disassembly, x) for x in texts)
    wide = "int64" if "int" in record.c.dtype else "float64"
    # Sums of integers wrap around.
    expected = [(a.astype(wide) @ b.astype(wide)).astype(record.c.dtype) for a, b in cases]
    assert_right_at_every_length(artifact, inputs, expected)


@pytest.mark.parametrize("target", ["aarch64:sme", "aarch64:sme2"])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_every_arrangement_that_za_holds_is_right(dtype, target):
    tiles, sides = np.dtype(dtype).itemsize, range(1, 5)
    changes = [
        {"rows": rows, "columns": columns, "transpose": way, "panel": 36}
        | {"unroll": 1 if way == "inside" else 8 >> (rows + columns) % 2, "pack_b": columns % 2}
        for rows, columns, way in itertools.product(sides, sides, ("ahead", "inside"))
        if rows * columns + rows * (way == "inside") <= tiles
    ]
    # Their k differ, so that each is a kernel of its own.
    cases = [
        (small_integers((37, k), dtype, 1), small_integers((k, 71), dtype, 2))
        for k in range(17, 17 + len(changes))
    ]
    model, inputs = products(cases, dtype)
    artifact, files = built(model, target, changes)
    used = set(re.findall(r"fmopa\s+(za\d)", listing(files)))
    assert len(used) == tiles
    assert_right_at_every_length(artifact, inputs, [a @ b for a, b in cases])


def test_tasks_on_several_threads_cover_a_ragged_product():
    a, b = small_integers((150, 101), "int8"), small_integers((101, 571), "int8", 1)
    model, inputs = products([(a, b)], "int32")
    artifact, _ = built(model, "aarch64:apple-m4", [{"row_blocks": 3, "column_blocks": 4}])
    for bits in (256, 512, 2048):
        (got,) = run_at(artifact, inputs, bits, threads=3).values()
        np.testing.assert_array_equal(got, a.astype("int32") @ b)


def test_an_operand_that_lies_in_columns_is_not_transposed():
    inputs = {"A": small_integers((19, 37)), "B": small_integers((19, 41), seed=1)}
    artifact, files = built("km,kn->mn", sizes="m=37,n=41,k=19")
    assert not re.search(r"za\dv", listing(files))
    assert_right_at_every_length(artifact, inputs, [inputs["A"].T @ inputs["B"]], (128, 1024))


def test_too_many_tiles_are_refused_by_name_before_any_code():
    program = prepare("mk,kn->mn", "aarch64:sme2", sizes=SQUARE)
    (kernel,) = program.kernels
    space = program.target.space(kernel)
    for change, message in [
        (
            {"transpose": "inside"},
            r"transposing A.*za0\.s, za1\.s, za2\.s, za3\.s for 2x2.*none free",
        ),
        ({"columns": 3}, r"2x3 accumulators, in 6 .*za0\.s, za1\.s, za2\.s, za3\.s free"),
    ]:
        assert space.normalise({**space.default, **change}) is None
        with pytest.raises(TooManyTilesError, match=message):
            program.target.generate(kernel, {**space.default, **change})


def with_epilogue(epilogue, dtype="float32", total="float32", shape=(37, 41, 9)):
    """`epilogue(sum, by column, by row, by element, scalar, math)` as a model, and by NumPy."""
    m, n, k = shape
    shapes = {"column": (n,), "row": (m,), "element": (m, n), "scalar": (1,)}
    inputs = {"a": small_integers((m, k), dtype), "b": small_integers((k, n), dtype, 1)}
    inputs |= {name: small_integers(x, total, 2) for name, x in shapes.items()}

    def compute(a, b, column, row, element, scalar):
        r, wide = te.reduce_axis((0, k)), "int32" if "int" in dtype else dtype
        sums = te.compute(
            (m, n), lambda i, j: te.sum(a[i, r].astype(wide) * b[r, j].astype(wide), r)
        )
        return te.compute(
            (m, n),
            lambda i, j: epilogue(
                sums[i, j].astype(total),
                column[j],
                row[i],
                element[i, j],
                scalar[0],
                te.max,
                te.min,
            ),
        )

    def expected():
        a, b, column, row, element, scalar = (x.astype(total) for x in inputs.values())
        return epilogue(a @ b, column, row[:, None], element, scalar, np.maximum, np.minimum)

    return relax_model(lambda builder, *xs: builder.emit_te(compute, *xs), inputs), inputs, expected


def streaming_part(text):
    return mnemonics(instructions_in("".join(re.findall(r"smstart.*?smstop", text, re.S))))


@pytest.mark.parametrize(
    ("epilogue", "types", "fused"),
    [
        (lambda x, c, r, e, s, up, down: down(up((x + c) * s, -9), 6), (), "fadd fmul fmax fmin"),
        (lambda x, c, r, e, s, up, down: up(e - (x - r) * c, 0), (), "fsub fmul fsubr fmax"),
        (lambda x, c, r, e, s, up, down: s * (e - x), ("int8", "int32"), "subr mul"),
        (lambda x, c, r, e, s, up, down: x * c + r, ("int8", "float32"), "scvtf fmul fadd"),
        (lambda x, c, r, e, s, up, down: down(up(x * r + c, e), 7), ("int8", "int32"), "smax smin"),
        (lambda x, c, r, e, s, up, down: up(x * s + e, r), ("float64",) * 2, "fmul fadd fmax"),
    ],
)
def test_bias_scale_and_clamp_are_applied_on_the_way_out(epilogue, types, fused):
    model, inputs, expected = with_epilogue(epilogue, *types)
    if not types:  # a clamp passes NaN on
        inputs["a"][3, 2] = inputs["column"][5] = np.nan
    artifact, files = built(model)
    assert set(fused.split()) <= streaming_part(listing(files)).keys()
    program = prepare(model, "aarch64:sme2")
    space = program.target.space(*program.kernels)
    assert space.plan(space.default).output_stride == 41  # no tile comes between
    assert_right_at_every_length(artifact, inputs, [expected()], (128, 512, 2048))


@pytest.mark.parametrize("fuse", [0, 1])
def test_the_rest_of_an_epilogue_runs_on_the_stored_tile(fuse):
    model, inputs, expected = with_epilogue(
        lambda x, c, r, e, s, up, down: (x + c) * up(x + c, e), shape=(70, 75, 5)
    )
    change = {"fuse": fuse, "row_blocks": 2, "column_blocks": 2}
    artifact, files = built(model, "aarch64:apple-m4", [change])
    assert len(artifact.plan.steps) == 1
    assert ("fadd" in streaming_part(listing(files))) == bool(fuse)
    assert_right_at_every_length(artifact, inputs, [expected()], (128, 512))


def test_one_tensor_may_be_both_operands_and_the_addend():
    x = small_integers((23, 23))
    model = relax_model(lambda _, x: relax.op.add(relax.op.matmul(x, x), x), {"x": x})
    assert_right_at_every_length(built(model)[0], {"x": x}, [x @ x + x], (256,))


@pytest.mark.parametrize("target", ["aarch64:sme2", "aarch64:apple-m4"])
def test_the_float32_main_loop_is_as_lean_as_arms_own(target):
    loop = main_loop(listing(built("mk,kn->mn", target, sizes=SQUARE)[1]), "fmopa")
    count = mnemonics(loop)
    vectors = 0
    for load in (x for x in loop if x.startswith("ld")):
        first, *last = map(int, re.findall(r"z(\d+)\.", load))
        vectors += (last or [first])[-1] - first + 1
    assert vectors == count["fmopa"] == 32
    assert len({x.split()[1] for x in loop if x.startswith("fmopa")}) == 4
    assert len(loop) / count["fmopa"] <= 1.5
    assert not {"smstart", "smstop", "bl"} & count.keys()


def test_a_chip_without_sme2_gets_none_of_it():
    artifact, files = built("mk,kn->mn", "aarch64:sme", sizes=SQUARE)
    assert artifact.plan.facts["features"] == ["neon", "sme"]
    assert not re.search(r"\bpn\d", listing(files))
    count = mnemonics(main_loop(listing(files), "fmopa"))
    assert count["ld1w"] == count["fmopa"]
