"""`tune --runner estimate`. Nothing here runs on the chips that it names."""

import itertools
import json
import re
from dataclasses import replace

import pytest
from support.command_line import run_json

import tensorize
from tensorize.compiler import passes
from tensorize.compiler.build import build
from tensorize.frontend.load import load_workload
from tensorize.graph.policy import Policy
from tensorize.runtime.artifact import Artifact
from tensorize.search.estimate import run as estimate
from tensorize.search.estimate.costs import Compiled, cost
from tensorize.search.estimate.listing import Count, MachineCode, read_kernel
from tensorize.search.estimate.shortlist import shortlist
from tensorize.search.extract import extract
from tensorize.search.job import Job
from tensorize.search.records.database import Database
from tensorize.search.records.record import MARGIN, Record, spell
from tensorize.targets.parse import parse_target


def program_of(target, dtype="float32", **sizes):
    workload = load_workload("mk,kn->mn", sizes=sizes or dict.fromkeys("mnk", 512), dtype=dtype)
    return passes.prepare(workload, parse_target(target), Policy())


def task_of(*arguments, **sizes):
    (task,) = extract([program_of(*arguments, **sizes)])
    return task


def run_here(program, db, trials=None, seconds=None):
    job = Job(None, {}, Policy(), None, db, trials, seconds, 0, None)
    return estimate.Estimation(job, [program], lambda message: None).run()


@pytest.mark.parametrize(
    "target, dtype",
    [
        *((x, "float16") for x in ("cuda:sm_80", "rocm:gfx942", "intel:pvc")),
        ("aarch64:neon", "float32"),
        pytest.param("aarch64:sme2", "float32", marks=pytest.mark.slow),
        pytest.param("x86:sapphirerapids", "bfloat16", marks=pytest.mark.slow),
    ],
)
def test_estimates_reach_compile_and_the_result_is_right(tmp_path, target, dtype):
    db, path = tmp_path / "t.db", tmp_path / "m.tzm"
    workload = ("mk,kn->mn", "--size", "m=70,n=40,k=300", "--dtype", dtype, "--target", target)
    said = run_json("tune", *workload, "--runner", "estimate", "--trials", 3, "--db", db)
    assert (said["trials"], said["failed"], said["evidence"]) == (3, 0, "estimated")
    (kernel,) = said["kernels"]
    assert kernel["default_ms"] is None and kernel["tuned_ms"] is None
    records = Database(db).records()
    assert [record.evidence for record in records] == ["estimated"] * 3
    best = min(records, key=lambda record: record.ratio)
    assert kernel["config"] == (best.config if best.ratio < 1 - MARGIN else None)
    if (
        kernel["config"] is None
    ):  # the default is often the best, and there would be nothing to build
        Database(db, write=True).add([replace(best, seconds=0.9, date="9999")])

    run_json("compile", *workload, "--db", db, "-o", path)
    program = program_of(target, dtype, m=70, n=40, k=300)
    recorded, default = (_code(build(program, {best.key: x})[0]) for x in ([best.config], []))
    assert _code(Artifact.load(path)) == recorded != default
    assert run_json("verify", *workload, "--db", db)["ok"]


def _code(artifact):
    """Without LLVM's metadata, which holds addresses."""
    sources = (
        x for name, x in sorted(artifact.files.items()) if name.endswith((".cu", ".cl", ".ll"))
    )
    return [re.sub(rb"!.*", b"", source) for source in sources]


def test_a_run_resumes_shows_no_time_and_yields_to_any_measurement(tmp_path):
    db, program = tmp_path / "t.db", program_of("x86:avx2", m=64, n=8, k=4096)
    first, second = run_here(program, db, 3), run_here(program, db, 2)
    assert [(x.trials, x.reused) for x in (first, second)] == [(3, 0), (2, 3)]
    records = Database(db).records()
    assert len({spell(record.config) for record in records}) == 5
    assert second.kernels[0].config and second.kernels[0].relative_cost < 1
    assert not re.search(r"\b[mu]s\b|speedup", str(second))
    shown = json.dumps(run_json("db", "show", records[0].key, "--db", db))
    assert "estimated" in shown and not re.search(r'(ms|seconds)": \d', shown)

    worst = max(records, key=lambda record: record.ratio)
    names = {"key": worst.key, "chip": worst.chip, "device": "a chip", "config": worst.config}
    Database(db, write=True).add([Record(**names, seconds=0.97, default_seconds=1.0)])
    assert run_here(program, db, 1).kernels[0].config == worst.config


def test_a_candidate_that_aborts_the_compiler_costs_one_trial(tmp_path, monkeypatch):
    program = program_of("x86:avx2", m=64, n=64, k=64)
    (task,) = extract([program])
    culprit, compile_all = list(itertools.islice(shortlist(task, 0), 2))[1], estimate.compile_all

    def faulty(target, kernel, configs):
        if culprit in configs:
            raise SystemExit(9)
        return compile_all(target, kernel, configs)

    monkeypatch.setattr(estimate, "compile_all", faulty)
    result = run_here(program, tmp_path / "t.db", 3)
    assert (result.trials, result.failed) == (3, 1)
    assert [x.config for x in Database(tmp_path / "t.db").records() if x.failure] == [culprit]


def test_a_small_space_runs_out_and_has_no_repeats():
    task = task_of("cuda:sm_80", "float16", m=16, n=16, k=64)
    every = itertools.product(*task.space.knobs.values())
    valid = (task.space.normalise(dict(zip(task.space.knobs, x, strict=True))) for x in every)
    expected = {spell(config) for config in valid if config} - {spell(task.default)}
    assert sorted(map(spell, shortlist(task, 0))) == sorted(expected) != []


def test_a_workload_with_no_contraction(tmp_path):
    result = tensorize.tune(
        "ij->ji", "cuda:sm_80", db=tmp_path / "t.db", runner="estimate", sizes={"i": 4, "j": 4}
    )
    assert result.trials == 0 and "Nothing to tune" in str(result)


@pytest.mark.parametrize("target", ["cuda:sm_80", "rocm:gfx942", "intel:pvc"])
def test_on_a_gpu_spills_and_instructions_cost(target):
    task = task_of(target, "float16", **dict.fromkeys("mnk", 4096))

    def of(spill_bytes=0, loop=100):
        code = MachineCode(Count(loop + 200, 32), ["add"] * loop, 32)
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
        cost(task.space, task.default, Compiled(0, 0, MachineCode(Count(0, 0), clean + x, tile)))
        for x in (idle, *(pair * 8 for pair in spills))
    )
    assert plain < x86 == arm


NVIDIA = """
other:
        /*0000*/  HMMA.16816.F32 R0, R1 ;
k:
.text.k:
        /*0000*/  MOV R1, c[0x0][0x28] ;
.L_x_0:
        /*0010*/  HMMA.16816.F32 R0, R1 ;
.L_x_1:
        /*0020*/  HMMA.16816.F32 R0, R1 ;
        /*0030*/  HMMA.16816.F32 R0, R1 ;
        /*0040*/  @P0 BRA `(.L_x_1) ;
        /*0050*/  @P1 BRA `(.L_x_0) ;
        /*0060*/  @P1 BRA `(.L_x_2) ;
.L_x_2:
        /*0070*/  EXIT ;
"""
AMD = """
0000000000001700 <k>:
\tv_mfma v[0:3], 0       // 000000001700: D3CD0034
0000000000001708 <L0>:
\tv_mfma v[0:3], v[0:3]  // 000000001708: D3CD0034
\ts_cbranch_scc1 L0      // 000000001710: BF880006
0000000000002a00 <__truncsfhf2>:
\ts_nop 0
"""


def test_the_main_loop_is_the_innermost_with_products():
    def read(text, product):
        code = read_kernel({"unit.s": text.encode()}, "k", product)
        return code and (code.whole, len(code.main_loop), code.loop_products)

    assert read(NVIDIA, "HMMA") == ((8, 3), 3, 2)
    assert read(AMD, "v_mfma") == ((3, 2), 2, 1)
    assert read(AMD.replace("scc1 L0", "scc1 L1"), "v_mfma") == ((3, 2), 0, 0)
    assert read(AMD, "HMMA") is None


@pytest.mark.parametrize(
    "target, dtype",
    [
        *((x, "float16") for x in ("cuda:sm_80", "rocm:gfx1100", "intel:pvc")),
        *((x, "float32") for x in ("cuda:sm_80", "x86:avx2", "aarch64:neon")),
    ],
)
def test_real_listings_show_their_main_loop(target, dtype):
    program = program_of(target, dtype, m=256, n=256, k=4096)
    (task,), (kernel,) = extract([program]), program.kernels
    (compiled,) = estimate.compile_all(program.target, kernel, [task.default])
    assert 1 < compiled.code.loop_products < len(compiled.code.main_loop)
    assert len(compiled.code.main_loop) < compiled.code.whole.instructions
    assert (compiled.registers > 0) == (program.target.executor != "cpu")
