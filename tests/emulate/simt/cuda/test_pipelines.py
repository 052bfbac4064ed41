"""A product with a producer, two consumers and a ring of stages, and each way to get it wrong."""

import re

import numpy as np
import pytest
from support.cuda_kernels import CudaProgram
from support.hopper_ptx import HEADER

from tensorize.emulate.simt.arguments import Value
from tensorize.emulate.simt.cuda.tensor_map import tensor_map
from tensorize.emulate.simt.device import KernelFault

# Each BAD(name) is true in one kernel alone.
GEMM = r"""
#define PRODUCT(d, a, b, adds) asm volatile("{ .reg .pred p; setp.ne.b32 p, %10, 0;" \
  "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7}," \
  "%8, %9, p, 1, 1, 0, 0; }" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), \
  "+f"(d[5]), "+f"(d[6]), "+f"(d[7]) : "l"(a), "l"(b), "r"(adds))
template <int wrong> __device__ __forceinline__ void gemm(
    int* how, float* spy, const CUtensorMap& a, const CUtensorMap& b, const CUtensorMap& c) {
  extern __shared__ __align__(1024) char ring[];
  __shared__ u64 full[2];
  __shared__ u64 empty[2];
  const int t = threadIdx.x, steps = how[0], tiles = how[1], BYTES = 144 * 128;
  if (t == 0)
    for (int s = 0; s < 2; ++s) {
      INIT(full + s, 1);
      if (!BAD(no_init)) INIT(empty + s, 8 + BAD(too_many_expected) - 4 * BAD(too_few_expected));
    }
  if (!BAD(no_fence_after_init)) PTX("fence.mbarrier_init.release.cluster");
  if (!BAD(no_barrier_after_init)) __syncthreads();
  if (t < 128) {
    if (!BAD(no_registers_given)) PTX("setmaxnreg.dec.sync.aligned.u32 40");
    if (t >= 32 || !elected()) return;
    for (int i = 0; i < tiles * steps - BAD(last_copy_missing) + BAD(copy_never_used); ++i) {
      char* stage = ring + i % 2 * BYTES;
      int parity = i / 2 % 2 ^ !BAD(producer_parity);
      if (!BAD(no_wait_for_empty)) WAIT(empty + i % 2, parity);
      EXPECT(full + i % 2, BYTES + 16 * BAD(too_many_bytes) - 16 * BAD(too_few_bytes));
      LOAD(stage + 16 * BAD(misaligned_stage), a, full + i % 2, i % steps * 64, i / steps * 128);
      LOAD(stage + 128 * 128, b, full + i % 2, i % steps * 64, 0);
    }
    return;
  }
  if (BAD(too_many_registers)) PTX("setmaxnreg.inc.sync.aligned.u32 240");
  else PTX("setmaxnreg.inc.sync.aligned.u32 232");
  const int group = t / 128 - 1, row = t % 128 / 32 * 16 + t % 32 / 4;
  const u64 fields = 1ull << 62 | 64ull << 32 | 1 << 16;
  float d[8], *staged = (float*)(ring + 2 * BYTES) + group * 64 * 16;
  for (int tile = 0, i = 0; tile < tiles; ++tile) {
    for (int k = 0; k < steps; ++k, ++i) {
      char* stage = ring + i % 2 * BYTES;
      if (BAD(no_loop)) TRY(full + i % 2, i / 2 % 2);
      else if (!(BAD(no_wait_for_full) && i == 1)) WAIT(full + i % 2, i / 2 % 2);
      if (!(BAD(no_first_fence) || (BAD(no_second_fence) && tile))) FENCE;
      if (BAD(write_after_fence) && !k) d[5] *= 2;
      for (int j = 0; j < 4; ++j) {
        u64 of_b = DESCRIBE(stage + 128 * 128 + 32 * j, fields + BAD(warps_disagree) * (t / 224));
        if (BAD(swizzle_of_64)) of_b += 1ull << 62;
        if (BAD(one_warp_skips) && t >= 352) continue;
        PRODUCT(d, DESCRIBE(stage + group * 8192 + 32 * j, fields), of_b, k + j);
      }
      if (!BAD(no_commit)) COMMIT;
      if (BAD(early_release) && t % 32 == 0) ARRIVE(empty + i % 2);
      RETIRE(1);
      if (BAD(read_in_flight)) spy[t] = d[7];
      if (BAD(write_in_flight)) d[0] += 1;
      if (BAD(store_to_stage) && t == 128) stage[5] = 0;
      if (k && t % 32 == 0 && !BAD(early_release) && !BAD(no_release)) ARRIVE(empty + (i - 1) % 2);
    }
    if (!BAD(no_last_wait)) RETIRE(0);
    if (t % 32 == 0 && !BAD(early_release)) ARRIVE(empty + (i - 1) % 2);
    if (t % 128 == 0 && !BAD(staging_reused)) PTX("cp.async.bulk.wait_group.read 0");
    BAR(sync, 1 + group, 128 + 32 * BAD(barrier_too_wide));
    for (int r = 0; r < 8; ++r)
      staged[(row + r / 2 % 2 * 8) * 16 + r / 4 * 8 + t % 4 * 2 + r % 2] = d[r];
    if (!BAD(no_proxy_fence) && !BAD(late_proxy_fence) && !BAD(fence_by_the_storer)) PROXY_FENCE;
    if (!BAD(no_barrier_before_store)) BAR(sync, 1 + group, 128);
    if (BAD(late_proxy_fence) && t % 128 == 1) PROXY_FENCE;
    if (BAD(fence_by_the_storer) && t % 128 == 0) PROXY_FENCE;
    if (t % 128 == 0) STORE(c, staged, 0, tile * 128 + group * 64);
    PTX("cp.async.bulk.commit_group");
  }
  if (!BAD(exit_with_store_running)) PTX("cp.async.bulk.wait_group 0");
  if (BAD(load_from_barrier)) spy[t] = full[1];
}
"""
REUSED = "a stage is reused before it is released: "
MISTAKES = {
    "no_init": ("mbarrier", "no mbarrier has been initialised"),
    "no_barrier_after_init": ("race", "between the mbarrier.init"),
    "no_fence_after_init": ("fence", "no fence.mbarrier_init"),
    "load_from_barrier": ("mbarrier", "where an mbarrier is"),
    "producer_parity": (
        "deadlock",
        "threads 0-30 have exited; thread 31 waits for phase 0 of the mbarrier at byte 0, which "
        "lacks 8 of 8 arrivals and 0 bytes; threads 32-127 have exited; threads 128-383 wait for",
    ),
    "too_many_expected": ("deadlock", "lacks 1 of 9 arrivals"),
    "too_many_bytes": ("deadlock", "lacks 0 of 1 arrivals and 16 bytes"),
    "no_release": ("deadlock", "lacks 8 of 8 arrivals"),
    "last_copy_missing": ("deadlock", "threads 0-127 have exited; threads 128-383 wait for phase"),
    "barrier_too_wide": ("deadlock", "barrier 1, which has 128 of its 160 threads"),
    "no_registers_given": ("deadlock", "232 registers, having started with 168, while 0 are spare"),
    "too_many_registers": ("deadlock", "240 registers, having started with 168, while 56 are"),
    "too_few_bytes": ("mbarrier", "16 bytes more than it expects"),
    "too_few_expected": ("reused", REUSED),
    "no_wait_for_empty": ("reused", REUSED + "this arrival falls in phase 1"),
    "early_release": ("reused", "a wgmma of warp group 1 may still be reading"),
    "no_commit": ("reused", "a wgmma of warp group 1 may still be reading"),
    "store_to_stage": ("reused", REUSED + "this thread writes byte 5"),
    "staging_reused": ("reused", "a bulk store of thread 128 may still be reading"),
    "no_wait_for_full": ("not-awaited", "a stage is read before its barrier completes"),
    "no_loop": ("not-awaited", "a stage is read before its barrier completes"),
    "read_in_flight": ("not-awaited", "read of an accumulator before the wait"),
    "write_in_flight": ("not-awaited", "of an accumulator before the wait"),
    "no_last_wait": ("not-awaited", "read of an accumulator before the wait"),
    "copy_never_used": ("not-awaited", "no thread has waited for the copy that signals"),
    "exit_with_store_running": ("not-awaited", "no thread has waited for a bulk store"),
    "no_first_fence": ("fence", "no register fence precedes"),
    "no_second_fence": ("fence", "an accumulator was touched after"),
    "write_after_fence": ("fence", "an accumulator was touched after"),
    "no_proxy_fence": ("fence", "no proxy fence"),
    "late_proxy_fence": ("fence", "no proxy fence"),
    "no_barrier_before_store": ("race", "and a bulk store of thread 128"),
    "swizzle_of_64": ("descriptor", "not the one that its data was copied with"),
    "warps_disagree": ("descriptor", "thread 224 gives wgmma other descriptors"),
    "one_warp_skips": ("divergence", "threads 256-383 wait for the rest of their warp group"),
    "misaligned_stage": ("misaligned", "a multiple of 128 bytes"),
}
BLAMED = {
    **dict.fromkeys(("no_init", "producer_parity"), "mbarrier.try_wait"),
    **dict.fromkeys(("too_few_bytes", "no_proxy_fence"), "cp.async.bulk.tensor"),
    **dict.fromkeys(("read_in_flight", "store_to_stage", "no_last_wait"), "st."),
    "no_loop": "wgmma.mma_async",
    "load_from_barrier": "ld.shared",
}
# Only ordinary accesses. BAD is 1 in the faulty kernel and 0 in its twin.
START = """int t = threadIdx.x, w = t / 32; __shared__ int s[32]; __shared__ u64 b[2];
  if (t < 32) s[t] = 0;
  if (t == 0) { INIT(b, COUNT); INIT(b + 1, 1); }
  __syncthreads();""".replace("\n", "")
ORDERS = {
    "write_after_arrival": (
        "race",
        32,
        "if (w == 0) { if (BAD) ARRIVE(b); s[t] = 1; if (!BAD) ARRIVE(b); }"
        "else { WAIT(b, 0); out[t] = s[t % 32]; }",
    ),
    "one_lane_arrives_for_all": (
        "race",
        1,
        "if (w == 0) { s[t] = 1; if (!BAD) __syncwarp(); if (t == 0) ARRIVE(b); }"
        "else { WAIT(b, 0); out[t] = s[t % 32]; }",
    ),
    "one_lane_waits_for_all": (
        "race",
        32,
        "if (w == 0) { s[t] = 1; ARRIVE(b); }"
        "else { if (t % 32 == 0) WAIT(b, 0); if (!BAD) __syncwarp(); out[t] = s[t % 32]; }",
    ),
    "one_of_two_readers_is_late": (
        "race",
        64,
        "if (w == 2) { WAIT(b, 0); s[t % 32] = 1; }"
        "if (w < 2) { if (BAD && !w) ARRIVE(b); out[t] = s[0]; if (!BAD || w) ARRIVE(b); }",
    ),
    "order_is_passed_on": (
        "race",
        1,
        "if (t == 0) { out[0] = 1; ARRIVE(b); }"
        "if (t == 32) { if (!BAD) WAIT(b, 0); ARRIVE(b + 1); }"
        "if (t == 64) { WAIT(b + 1, 0); out[1] = out[0]; }",
    ),
    "outside_the_named_barrier": (
        "race",
        1,
        "if (w == 0) { s[t] = 1; BAR(arrive, 3, 64); } if (w == 1) BAR(sync, 3, 64);"
        "if (w == 1 + BAD) out[t] = s[t % 32];",
    ),
    "arriving_is_not_waiting": (
        "race",
        1,
        "if (w == 0) { s[t] = 1; BAR(arrive, 3, 64); }"
        "if (w == 1) { if (BAD) BAR(arrive, 3, 64); else BAR(sync, 3, 64); out[t] = s[t % 32]; }",
    ),
    "counts_differ": ("operand", 1, "BAR(sync, 1, 160 - 32 * BAD * w);"),
    "parity_is_ambiguous": (
        "mbarrier",
        1,
        "if (t == 0) for (int i = 0; i < 3; ++i) { ARRIVE(b); WAIT(b, i % 2); }"
        "if (t == 0) ARRIVE(b + 1); if (t == 32) { if (!BAD) WAIT(b + 1, 0); WAIT(b, 0); }",
    ),
    "wait_can_be_overtaken": (
        "deadlock",
        1,
        "if (t == 128) { if (BAD) ARRIVE(b + 1); WAIT(b, 0); if (!BAD) ARRIVE(b + 1); }"
        "if (t == 0) { ARRIVE(b); WAIT(b + 1, 0); WAIT(b, 0); ARRIVE(b); }",
    ),
    "arrival_while_bytes_are_due": ("mbarrier", 1, "if (t <= BAD) EXPECT(b, 16);"),
    "initialised_twice": (
        "mbarrier",
        1,
        'if (t == 0) { if (!BAD) asm volatile("mbarrier.inval.shared.b64 [%0];" :: AT(b));'
        "INIT(b, 1); }",
    ),
    "outlasts_the_clock": (
        "race",
        1,
        "for (int i = 0; i < 70000; ++i) { if (t == 0) { s[0] = i; ARRIVE(b); WAIT(b + 1, i % 2); }"
        "if (t == 32) { WAIT(b, i % 2); out[0] = s[0]; ARRIVE(b + 1); } }"
        "if (BAD && t == 32) s[0] = -1; if (t == 0) out[1] = s[0];",
    ),
}
VARIANTS = [*MISTAKES, "fence_by_the_storer", "right"]
SOURCE = HEADER + re.sub(
    r"BAD\((\w+)\)", lambda found: f"(wrong == {VARIANTS.index(found[1])})", GEMM
)
SOURCE += "".join(
    f"KERNEL __launch_bounds__(384, 1) {name}(int* how, float* spy, MAP a, MAP b, MAP c) "
    f"{{ gemm<{number}>(how, spy, a, b, c); }}\n"
    for number, name in enumerate(VARIANTS)
)
SOURCE += """
KERNEL __launch_bounds__(256, 1) registers_to_spare() {
  if (threadIdx.x < 128) PTX("setmaxnreg.dec.sync.aligned.u32 40");
  else PTX("setmaxnreg.inc.sync.aligned.u32 232");
}
"""
SOURCE += "".join(
    f"KERNEL {name}{bad}(int* out) {{ {START} {body} }}\n".replace("BAD", bad).replace(
        "COUNT", str(count)
    )
    for name, (_, count, body) in ORDERS.items()
    for bad in "01"
)


@pytest.fixture(scope="module")
def program():
    return CudaProgram(SOURCE, 90)


def multiply(program, m, n, k, mistake="right"):
    random = np.random.default_rng(0)
    a, b = (random.integers(-7, 8, (rows, k)).astype("float16") for rows in (m, n))
    c = np.full((m + 1, 16), -1, "float32")
    how = np.int32([-(-k // 64), -(-m // 128)])
    maps = [
        {"dtype": "float16", "extents": [k, m], "strides": [2 * k], "box": [64, 128]},
        {"dtype": "float16", "extents": [k, n], "strides": [2 * k], "box": [64, 16]},
        {"dtype": "float32", "extents": [n, m], "strides": [64], "box": [16, 64], "swizzle": 0},
    ]
    pairs = zip(maps, (a, b, c), strict=True)
    records = [Value(tensor_map({"swizzle": 128} | x), [(0, array)]) for x, array in pairs]
    counts = program.launch(mistake, [1], [384], 44 << 10, [how, c, *records])
    return a.astype("float32") @ b.T, c, counts


@pytest.mark.parametrize("m, n, k", [(128, 16, 64), (256, 16, 320), (300, 12, 200)])
def test_the_product_is_exact_and_stays_inside_its_tensor(program, m, n, k):
    expected, c, counts = multiply(program, m, n, k)
    np.testing.assert_array_equal(c, np.pad(expected, ((0, 1), (0, 16 - n)), constant_values=-1))
    assert counts.executed == {"wgmma.m64n16k16.f16.f32": 2 * -(-m // 128) * 4 * -(-k // 64)}


def test_the_proxy_fence_may_follow_the_barrier(program):
    expected, c, _ = multiply(program, 256, 16, 320, "fence_by_the_storer")
    np.testing.assert_array_equal(c[:-1], expected)


def test_a_request_may_be_under_what_the_launch_bounds_allow(program):
    assert not program.launch("registers_to_spare", [1], [256], 0, []).executed


@pytest.mark.parametrize("mistake", MISTAKES)
def test_each_mistake_is_named(program, mistake):
    with pytest.raises(KernelFault) as caught:
        multiply(program, 256, 16, 320, mistake)
    kind, words = MISTAKES[mistake]
    assert caught.value.kind == kind and words in str(caught.value), caught.value
    assert BLAMED.get(mistake, "") in program.blamed(caught.value)


@pytest.mark.parametrize("name", ORDERS)
def test_partial_barriers_order_just_what_they_should(program, name):
    program.launch(f"{name}0", [1], [160], 0, [np.zeros(160, "int32")])
    with pytest.raises(KernelFault) as caught:
        program.launch(f"{name}1", [1], [160], 0, [np.zeros(160, "int32")])
    assert caught.value.kind == ORDERS[name][0], caught.value
