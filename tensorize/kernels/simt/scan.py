"""Running sums along lines of neighbours: a warp takes each piece, and each lane a run of it."""

from collections.abc import Sequence

from tvm import tirx

from tensorize.frontend.actions import Scan
from tensorize.kernels.kernel import Code
from tensorize.kernels.simt.device import VECTOR_BYTES, Device
from tensorize.kernels.simt.program import Program
from tensorize.kernels.simt.runs import Run, item_bytes
from tensorize.sizes import typical
from tensorize.support.integers import ceil_div
from tensorize.tir.expressions import Axis, Buffer, constant, dtype_of, load

WARPS = 4


def suits_warps(scan: Scan, tensors: Sequence[Buffer]) -> bool:
    """Else a thread for each line reads its neighbours' neighbours, or has little to do."""
    return scan.inner == 1 and typical(scan.extent) >= 16 and item_bytes(tensors[0]) >= 4


def scan_kernel(scan: Scan, tensors: Sequence[Buffer], device: Device) -> Code:
    (source, *starts, result), lanes = tensors, device.lanes
    pieces, dtype = scan.outer * scan.pieces, dtype_of(source)
    warps = WARPS if typical(pieces) >= WARPS * device.processors else 1
    program = Program(device, ceil_div(pieces, warps), warps * lanes)
    piece, lane = program.block * warps + program.thread // lanes, program.thread % lanes
    line, along = axes = Axis.new("line", scan.outer), Axis.new("along", scan.extent)
    x, y = (load(tensor, [line.var * scan.extent + along.var]) for tensor in (source, result))
    run = Run.widest(axes, along, VECTOR_BYTES // item_bytes(x), lambda _: True)
    own = program.array("own", run.width + 1, dtype)
    carried, before, whole, other, start = (
        load(program.array(name, 1, dtype), [0])
        for name in ("carried", "before", "whole", "other", "start")
    )
    zero = constant(0, dtype)
    for register in (carried, start, load(own, [0])):
        program.assign(register, zero)
    for tensor in starts:
        with program.when(piece < pieces):
            program.assign(start, load(tensor, [program.simplified(piece)]))
    with program.loop(ceil_div(scan.length, lanes * run.width), name="turn") as turn:
        at = (turn * lanes + lane) * run.width
        point = program.point(axes, piece // scan.pieces, piece % scan.pieces * scan.length + at)
        inside = piece < pieces, at < scan.length, point[along.var] < scan.extent
        program.assign(whole, zero)
        with program.when(*inside):
            value_at = run.read(program, x, point)
            with program.unrolled("step", run.width) as step:
                program.assign(whole, whole + value_at(step))
                program.assign(load(own, [step + 1]), whole)
        # Halves of ever larger groups trade their totals, and the upper one adds the lower's.
        program.assign(before, carried)
        for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
            program.assign(other, program.dialect.exchange(whole, distance))
            program.assign(before, tirx.Select(lane // distance % 2 > 0, before + other, before))
            program.assign(whole, whole + other)
        program.assign(carried, carried + whole)
        with program.when(*inside):
            included = int(not scan.is_exclusive)
            run.write(program, y, point, lambda x: before + load(own, [x + included]) + start)
    return program.code({x: at for at, x in enumerate(tensors)})
