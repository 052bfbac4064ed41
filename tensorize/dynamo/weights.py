"""Learn at no cost whether a weight has been written to.

A tensor's version misses writes through `.data`. So its storage is marked copy-on-write, and the
copy dropped: PyTorch then clears the mark, in place, as it hands out any pointer to write through.
Not all who ask for one do write, so a checksum decides.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch._C import _is_cow_tensor, _storage_id

from tensorize.frontend.torch.arrays import as_array

# A storage's own object, and the weight.
_USERS_OF_ITS_OWN = 2


class _Marks:
    """Graphs may share a weight, and only the first to look finds its mark cleared."""

    checksums: ClassVar = weakref.WeakKeyDictionary[torch.UntypedStorage, int | None]()
    changes = 0


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _is_shared_outside(storage: torch.UntypedStorage) -> bool:
    """NumPy, for one, writes without asking. Lending it a storage makes that one of fixed size."""
    return (
        not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) > _USERS_OF_ITS_OWN
    )


def _checksum(storage: torch.UntypedStorage) -> int | None:
    """It leaves the storage marked. None where writes could go unseen."""
    if _Marks.checksums.get(storage) is not None and _is_cow_tensor(_bytes_of(storage)):
        return _Marks.checksums[storage]
    is_watched = not _is_shared_outside(storage) and _marked(whole := _bytes_of(storage))
    checksum = zlib.crc32(as_array(whole).data) if is_watched else None
    _Marks.changes += _Marks.checksums.get(storage, checksum) != checksum
    _Marks.checksums[storage] = checksum
    return checksum


def _marked(whole: torch.Tensor) -> bool:
    try:
        torch._lazy_clone(whole)
    except RuntimeError:  # its memory is not PyTorch's own
        if not _is_a_files_private_copy(torch._C._data_address(whole)):
            return False
        whole.untyped_storage()._swap_data_ptr_(whole.clone().untyped_storage())
        torch._lazy_clone(whole)
    return True


def _is_a_files_private_copy(address: int) -> bool:
    """As safetensors loads weights. Nothing else sees those pages, so they may be moved."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, _, _, inode, *_ = line.split()
        start, end = (int(x, 16) for x in span.split(b"-"))
        if start <= address < end:
            return access.endswith(b"p") and inode != b"0"
    return False


def can_watch(weight: Any) -> bool:
    is_plain = isinstance(weight, torch.Tensor) and weight.layout == torch.strided
    return is_plain and weight.numel() > 0 and _checksum(weight.untyped_storage()) is not None


class Frozen:
    """Some of a call's arguments, as they are now. `can_watch` has passed each."""

    def __init__(self, arguments: Sequence[Any], positions: Sequence[int]) -> None:
        self.positions, weights = positions, [arguments[at] for at in positions]
        storages = [x.untyped_storage() for x in weights]
        self._numbers = list(map(_storage_id, weights))
        # Of those that are only a part of their storage.
        parts = (at for at, x in enumerate(weights) if x.nbytes != storages[at].nbytes())
        self._offsets = {at: weights[at].storage_offset() for at in parts}
        self._storages = list(map(weakref.ref, storages))
        self._checksums, self._changes = list(map(_checksum, storages)), _Marks.changes

    def holds(self, arguments: Sequence[Any]) -> bool:
        weights = [arguments[at] for at in self.positions]
        if list(map(_storage_id, weights)) != self._numbers or self._shifted(weights):
            return False
        if self._changes == _Marks.changes and all(map(_is_cow_tensor, weights)):
            return True
        return self.may_return()

    def may_return(self) -> bool:
        """Whether its own storages still hold what they did."""
        is_same = not any(self._has_changed(at) for at in range(len(self._storages)))
        self._changes = _Marks.changes if is_same else -1
        return is_same

    def _has_changed(self, at: int) -> bool:
        storage = self._storages[at]()
        return storage is None or _checksum(storage) != self._checksums[at]

    def differences(self, arguments: Sequence[Any]) -> list[int]:
        weights = [arguments[at] for at in self.positions]
        moved = {at for at, x in enumerate(weights) if _storage_id(x) != self._numbers[at]}
        moved.update(self._shifted(weights), filter(self._has_changed, range(len(weights))))
        return [self.positions[at] for at in moved]

    def _shifted(self, weights: Sequence[torch.Tensor]) -> list[int]:
        return [at for at, n in self._offsets.items() if weights[at].storage_offset() != n]

    def when_gone(self, forget: Callable[[Frozen], None]) -> None:
        """Once a storage is freed, another may get its number, and our copy only wastes memory."""
        own, told = weakref.ref(self), weakref.WeakMethod(forget)

        def gone(_: Any) -> None:
            if (frozen := own()) and (tell := told()):
                tell(frozen)

        self._storages = [weakref.ref(x(), gone) for x in self._storages]
