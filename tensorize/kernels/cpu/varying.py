"""The tiling of a contraction whose extents vary, from the one chosen for its typical sizes."""

import copy
from dataclasses import replace

from tensorize.kernels.cpu.default import default_tiling
from tensorize.kernels.cpu.limits import canonical, tiles_of
from tensorize.kernels.cpu.machine import Machine
from tensorize.kernels.cpu.problem import DIRECT, Problem
from tensorize.kernels.cpu.space import CpuSpace
from tensorize.kernels.cpu.tiling import Tiling
from tensorize.kernels.kernel import Config, Kernel
from tensorize.kernels.sized import at_typical_sizes
from tensorize.sizes import Extent, is_fixed, largest
from tensorize.support.integers import ceil_div

# Rows that are usually few may be many, and a tile for so many is no slower for one.
LEAST_USUAL_ROWS = 24
# Rows beside the padding are taken one by one, so they must be rare, or a copy be dear.
LEAST_SHARE_INSIDE, NARROW_VECTORS = 0.97, 4


def tiling_of(kernel: Kernel, machine: Machine, config: Config) -> Tiling:
    likeness = at_typical_sizes(kernel)
    space = CpuSpace(Problem(likeness, machine))
    if likeness is kernel:
        return space.tiling(config)
    usual, problem = space.tiling(config), Problem(kernel, machine)
    if usual.problem.view == DIRECT and _suits_any_size(usual.problem):
        direct = Problem(kernel, machine, DIRECT)
        problem = direct if direct.windows else problem
    if usual.problem.view != problem.view:
        usual = space.tiling(config := space.default_as_mapped)
    if config in (space.default, space.default_as_mapped) and not problem.windows:
        usual = _for_larger_runs(usual, problem)
    t = replace(usual, problem=problem, k_parts=1, prefetch_a=0)
    if not is_fixed(problem.k):
        t = replace(t, k_blocks=1, order=t.order.replace("knm", "nkm"), prefetch=0)
    packs_b = t.pack_b or not problem.b_fits_in_place
    return replace(
        t,
        row_blocks=blocks_for(t.row_tiles, usual.row_blocks, usual.row_tiles),
        column_blocks=blocks_for(t.panels, usual.column_blocks, usual.panels),
        stage_a=int(t.stage_a or problem.a_stride is None),
        pack_b=int(packs_b),
        prefetch=int(t.prefetch and (problem.b_is_constant or problem.b_fits_in_place)),
    )


def _suits_any_size(usual: Problem) -> bool:
    assert usual.windows
    is_narrow = usual.n <= NARROW_VECTORS * usual.lanes
    return is_narrow or usual.windows.share_inside >= LEAST_SHARE_INSIDE


def _for_larger_runs(usual: Tiling, problem: Problem) -> Tiling:
    if is_fixed(problem.m) or usual.problem.m >= LEAST_USUAL_ROWS:
        return usual
    taller = copy.copy(usual.problem)
    taller.m = min(largest(problem.m), LEAST_USUAL_ROWS)
    return canonical(default_tiling(taller, tiles_of(taller)))


def blocks_for(tiles: Extent, usual_blocks: int, usual_tiles: int) -> Extent:
    """More of them as the extent grows, so that a block stays in the cache. Some may be empty."""
    return usual_blocks if is_fixed(tiles) else usual_blocks * ceil_div(tiles, max(usual_tiles, 8))
