import pytest

from tensorize.intrin.arm.za import Allocator, Tile, TooManyTilesError


@pytest.mark.parametrize(
    ("tile", "name", "mask"),
    [
        (Tile(1, 0), "za0.b", 0xFF),
        (Tile(2, 1), "za1.h", 0xAA),
        (Tile(4, 0), "za0.s", 0x11),
        (Tile(4, 3), "za3.s", 0x88),
        (Tile(8, 7), "za7.d", 0x80),
    ],
)
def test_a_tiles_mask_is_the_manuals(tile, name, mask):
    assert (str(tile), tile.mask) == (name, mask)


def test_tiles_of_different_types_overlap():
    za = Allocator()
    singles = za.take(4, 3, "sums")
    assert list(map(str, za.take(8, 1, "staging"))) == ["za3.d"]
    with pytest.raises(TooManyTilesError, match=r"za2\.s for sums; za3\.d for staging; none free"):
        za.take(4, 1, "more")
    za.release(singles[1:2])
    assert list(map(str, za.take(8, 3, "more"))) == ["za1.d", "za5.d", "za7.d"]
