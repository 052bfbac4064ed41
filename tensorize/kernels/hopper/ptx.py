"""The statements around `wgmma`."""

from tensorize.intrin.nvidia import wgmma_emitters as text
from tensorize.intrin.nvidia.emitters import device_call
from tensorize.kernels.simt.device import Statement
from tensorize.tir.expressions import Buffer, bytes_of, dtype_of, load


def begin_products() -> Statement:
    return device_call("begin_products", text.FENCE)


def commit_products() -> Statement:
    return device_call("commit_products", text.COMMIT)


def await_products(pending: int) -> Statement:
    return device_call(f"await_products_{pending}", text.awaiting(pending))


def pin(registers: Buffer) -> Statement:
    dtype, words = dtype_of(registers), bytes_of(registers) // 4
    body, first = text.pinning("registers", dtype, words), load(registers, [0, 0, 0])
    return device_call(f"pin_{words}_{dtype}", body, registers=("void*", first))
