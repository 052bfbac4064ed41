import math
import random

import pytest
from support.small_models import prepare


def space_of(sizes, target="aarch64:sme2", **options):
    program = prepare("mk,kn->mn", target, sizes=sizes, **options)
    return program.target.space(program.kernels[0])


def arrangements(space):
    sides = space.knobs["rows"], space.knobs["columns"]
    tried = ({**space.default, "rows": x, "columns": y} for x in sides[0] for y in sides[1])
    return {(x["rows"], x["columns"]) for x in map(space.normalise, tried) if x}


def test_the_arrangements_are_those_that_za_holds():
    single = arrangements(space_of("m=300,n=300,k=64"))
    double = arrangements(space_of("m=300,n=300,k=64", dtype="float64"))
    assert {(2, 2), (1, 4), (4, 1)} <= single and max(x * y for x, y in single) == 4
    assert {(2, 4), (4, 2)} <= double and max(x * y for x, y in double) == 8


@pytest.mark.parametrize(
    ("target", "m", "tiles"),
    [("aarch64:apple-m4", 16, (1, 4)), ("aarch64:sme2", 16, (2, 2)), ("aarch64:sme2", 4, (1, 4))],
)
def test_the_default_counts_on_a_length_only_where_the_chip_fixes_it(target, m, tiles):
    default = space_of(f"m={m},n=512,k=64", target).default
    assert (default["rows"], default["columns"]) == tiles


@pytest.mark.parametrize("sizes", ["m=2,n=3,k=5", "m=500,n=1000,k=300"])
def test_configurations_have_one_spelling_and_finite_features(sizes):
    space, rng = space_of(sizes), random.Random(0)
    assert all(space.default[name] in values for name, values in space.knobs.items())
    drawn = ({x: rng.choice(values) for x, values in space.knobs.items()} for _ in range(200))
    valid = [space.default, *filter(None, map(space.normalise, drawn))]
    assert len(valid) > 20
    for config in valid:
        features = space.features(config)
        assert space.normalise(config) == config
        assert len(features) == len(space.features(space.default))
        assert all(map(math.isfinite, features))


@pytest.mark.parametrize(
    "change", [{"rows": 0}, {"rows": 5}, {"unroll": 3}, {"panel": "x"}, {"transpose": 1}, {"z": 1}]
)
def test_a_damaged_configuration_is_invalid(change):
    space = space_of("m=64,n=64,k=64")
    assert space.normalise({**space.default, **change}) is None
