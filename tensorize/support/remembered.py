"""Let a build take a kernel's files from an earlier one, while someone above keeps them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

Files = Mapping[str, bytes]
# It is given the platform whose tools make the files, all else that they depend on, and the work.
Keeper = Callable[[str, str, Callable[[], Files]], Files]

_keeper: ContextVar[Keeper | None] = ContextVar("keeper", default=None)


def remembered(platform: str, source: Callable[[], str], make: Callable[[], Files]) -> Files:
    keeper = _keeper.get()
    return keeper(platform, source(), make) if keeper else make()


@contextmanager
def kept_by(keeper: Keeper) -> Iterator[None]:
    token = _keeper.set(keeper)
    try:
        yield
    finally:
        _keeper.reset(token)
