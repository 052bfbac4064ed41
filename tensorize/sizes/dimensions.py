"""Find the sizes from the shapes of the inputs."""

from collections.abc import Sequence

from tensorize.sizes.size import Extent, Size, Symbol, value_of


def lone_symbol(extent: Extent) -> tuple[Symbol, int, int] | None:
    """The symbol, factor and offset of `factor * symbol + offset`."""
    if not isinstance(extent, Size):
        return None
    (atoms, factor), *others = (x for x in extent.terms.items() if x[0])
    if others or len(atoms) > 1 or not isinstance(atoms[0], Symbol):
        return None
    return atoms[0], factor, extent.terms.get((), 0)


def solve(pairs: Sequence[tuple[Extent, int]]) -> dict[Symbol, int]:
    """Each pair is a declared extent and the real one. The caller checks that all then agree."""
    sizes: dict[Symbol, int] = {}
    # Sums go last, so that a mask of the wrong length is blamed, and not the cache.
    pending = sorted((x for x in pairs if isinstance(x[0], Size)), key=lambda x: len(x[0].terms))
    while pending:
        left = []
        for extent, number in pending:
            rest = value_of(extent, sizes) if sizes else extent
            if lone := lone_symbol(rest):
                sizes[lone[0]] = (number - lone[2]) // lone[1]
            elif isinstance(rest, Size):
                left.append((extent, number))
        if len(left) == len(pending):
            break
        pending = left
    return sizes
