import pytest
from support.products import task_of

from tensorize.search.estimate.costs import Compiled, cost
from tensorize.search.estimate.listing import MachineCode


@pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx942", "intel:pvc"])
def test_on_a_gpu_spills_and_instructions_cost(target):
    task = task_of(target, "float16", **dict.fromkeys("mnk", 4096))

    def of(spill_bytes=0, loop=100):
        code = MachineCode(loop + 200, 32, ["add"] * loop, 32)
        return cost(task.space, task.default, Compiled(128, spill_bytes, code))

    assert of(spill_bytes=512) > of() < of(loop=1000)


def test_on_a_gpu_registers_cost_occupancy():
    task = task_of("cuda:sm_80", "float16", **dict.fromkeys("mnk", 4096))
    small = task.fitted({"tile_m": 32, "tile_n": 32, "warps_m": 2, "warps_n": 2, "steps": 2})
    few, many = (cost(task.space, small, Compiled(n, 0, None)) for n in (64, 255))
    assert few < many


def test_on_a_cpu_spills_cost():
    task = task_of("x86:avx512")
    tile = task.default["rows"] * task.default["columns"]
    clean = ["vfmadd231ps %zmm1, %zmm2, %zmm3 "] * tile + ["vmovups (%rax), %zmm1 "] * 10
    spills = [
        ["vmovups %zmm3, 64(%rsp) ", "vmovups 64(%rsp), %zmm3 "],
        ["str q3, [sp, #64] ", "ldr q3, [sp, #64] "],
    ]
    idle = ["nop "] * 16
    plain, x86, arm = (
        cost(task.space, task.default, Compiled(0, 0, MachineCode(0, 0, clean + x, tile)))
        for x in (idle, *(pair * 8 for pair in spills))
    )
    assert plain < x86 == arm
