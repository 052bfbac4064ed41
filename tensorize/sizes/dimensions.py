"""Find the sizes from the shapes of the inputs."""

from collections.abc import Iterator, Sequence

from tensorize.sizes.size import Extent, Size, Symbol, symbols_in, value_of


def lone_symbol(extent: Extent) -> tuple[Symbol, int, int] | None:
    """The symbol, factor and offset of `factor * symbol + offset`."""
    if not isinstance(extent, Size):
        return None
    (atoms, factor), *others = (x for x in extent.terms.items() if x[0])
    if others or len(atoms) > 1 or not isinstance(atoms[0], Symbol):
        return None
    return atoms[0], factor, extent.terms.get((), 0)


def solutions(
    shapes: Sequence[Sequence[Extent]],
) -> Iterator[tuple[Symbol, tuple[int, int], Extent, Extent]]:
    """Each symbol, a shape and an axis that give it, and that extent's slope and offset in it.

    Those hold only earlier symbols. The caller checks that all extents then agree.
    """
    axes = [((at, axis), n) for at, shape in enumerate(shapes) for axis, n in enumerate(shape)]
    # Sums go last, so that a mask of the wrong length is blamed, and not the cache.
    pending = sorted((x for x in axes if isinstance(x[1], Size)), key=lambda x: len(x[1].terms))
    known: set[Symbol] = set()
    for _ in symbols_in(extent for _, extent in pending):
        for where, extent in pending:
            if len(unknown := symbols_in([extent]) - known) == 1:
                (symbol,) = unknown
                offset = value_of(extent, {symbol: 0})
                slope = value_of(extent, {symbol: 1}) - offset
                if slope * symbol.size + offset == extent:
                    known.add(symbol)
                    yield symbol, where, slope, offset
                    break
