"""`tensorize.run_ptx`, as a kernel's author uses it."""

import numpy as np
import pytest
from support.cuda_kernels import ptx_for
from support.hopper_ptx import HEADER

import tensorize
from tensorize import TensorizeError, run_ptx

SCALE = """// Each thread scales one element.
.version 8.0
.target sm_80
.address_size 64
.visible .entry scale(.param .u64 x, .param .u64 y, .param .u32 n, .param .f32 by)
{
  .reg .pred %p; .reg .b32 %r<4>; .reg .b64 %rd<3>; .reg .f32 %f<2>;
  mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x;
  mad.lo.s32 %r0, %r0, %r1, %r2;
  ld.param.u32 %r3, [n];
  setp.ge.s32 %p, %r0, %r3;
  @%p bra END;
  ld.param.u64 %rd0, [x]; ld.param.u64 %rd1, [y]; ld.param.f32 %f1, [by];
  mad.wide.s32 %rd0, %r0, 4, %rd0;
  mad.wide.s32 %rd1, %r0, 4, %rd1;
  ld.global.f32 %f0, [%rd0];
  mul.f32 %f0, %f0, %f1;
  st.global.f32 [%rd1], %f0;
END:
  ret;
}
"""
KERNELS = (
    HEADER
    + r"""
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_pipeline.h>
#include <cstdio>
namespace cg = cooperative_groups;
struct Rows { char tag; float* data; short count; };
__constant__ int PRIMES[] = {2, 3, 5, 7};
__device__ __noinline__ int2 halves(int x, const int* table) { return {x / 2, table[x % 4]}; }
KERNEL strided(float* x, float* y, int stride) { y[threadIdx.x] = x[threadIdx.x * stride]; }
KERNEL by_struct(Rows rows) { if (threadIdx.x < rows.count) rows.data[threadIdx.x] = rows.tag; }
KERNEL calls(int* out) {
  int t = threadIdx.x, own[4] = {t, 1, 2, 3};
  int2 both = halves(t, own);
  switch (t % 5) { case 0: out[t] = both.x; break; case 1: out[t] = both.y; break;
                   case 2: printf("%d", t); default: out[t] = PRIMES[t % 4]; }
}
KERNEL leaves_early(int* out) {
  __shared__ int s[64];
  if (threadIdx.x >= 40) return;
  s[threadIdx.x] = threadIdx.x, __syncthreads();
  out[threadIdx.x] = s[39 - threadIdx.x] + __syncthreads_count(threadIdx.x % 2);
}
KERNEL in_tiles(int* out) {
  auto tile = cg::tiled_partition<8>(cg::this_thread_block());
  int t = threadIdx.x, total = cg::reduce(tile, t, cg::plus<int>());
  out[t] = total + 1000 * __popc(__match_any_sync(~0u, t / 3)) + 10000 * tile.any(t == 9);
  if (t % 2) out[32 + t] = __shfl_xor_sync(~0u, t, 1);
  else asm volatile("shfl.sync.bfly.b32 %0, %1, 1, 31, -1;" : "=r"(out[32 + t]) : "r"(-t));
}
KERNEL by_barrier(int4* x, int4* y, int waits) {
  __shared__ int4 s[64];
  __shared__ u64 b;
  if (!threadIdx.x) INIT(&b, 64);
  __syncthreads();
  __pipeline_memcpy_async(s + threadIdx.x, x + threadIdx.x, 16);
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: AT(&b) : "memory");
  if (waits) WAIT(&b, 0);
  __syncthreads(), y[threadIdx.x] = s[63 - threadIdx.x];
}
KERNEL __cluster_dims__(4) neighbours(int* out, int skipped) {
  __shared__ int s[32];
  auto cluster = cg::this_cluster();
  s[threadIdx.x] = blockIdx.x;
  if (skipped != 1) cluster.sync();
  auto other = cluster.map_shared_rank(s, cluster.block_rank() ^ 1);
  out[blockIdx.x * 32 + threadIdx.x] = other[threadIdx.x];
  if (skipped != 2) cluster.sync();
}
KERNEL __cluster_dims__(2) sends(int* out) {
  __shared__ alignas(16) int s[96];
  __shared__ u64 b;
  int t = threadIdx.x;
  if (!t) { INIT(&b, 1); EXPECT(&b, 256); PTX("fence.mbarrier_init.release.cluster"); }
  s[64 + t] = 100 * blockIdx.x + t;
  PROXY_FENCE; cg::this_cluster().sync();
  unsigned to = __cvta_generic_to_shared(s) ^ 1 << 24;
  unsigned told = __cvta_generic_to_shared(&b) ^ 1 << 24;
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
               :: "r"(to + 4 * t), "r"(int(blockIdx.x)), "r"(told));
  if (!t) asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
                       " [%0], [%1], 128, [%2];" :: "r"(to + 128), AT(s + 64), "r"(told));
  WAIT(&b, 0);
  cg::this_cluster().sync(), out[blockIdx.x * 32 + t] = 1000 * s[t] + s[32 + t];
}
KERNEL adds_a_box(MAP from, MAP to) {
  __shared__ alignas(1024) float s[8 * 32];
  __shared__ u64 b;
  INIT(&b, 1); PROXY_FENCE; EXPECT(&b, 1024); LOAD(s, from, &b, 32, 4); WAIT(&b, 0);
  asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.tile.bulk_group"
               " [%0, {0, 0}], [%1];" :: "l"(&to), AT(s));
  PTX("cp.async.bulk.commit_group"); PTX("cp.async.bulk.wait_group 0");
}
KERNEL counts_for_ever(u64* out) { for (u64 i = 0;; ++i) *(volatile u64*)out = i; }
"""
)


@pytest.fixture(scope="module")
def text():
    return ptx_for(KERNELS, 90)


def scale(text=SCALE, x=None, y=None, n=100, **launch):
    x = np.arange(100, dtype="float32") if x is None else x
    y = np.zeros(100, "float32") if y is None else y
    launch = {"grid": (2, 1, 1), "block": (64, 1, 1)} | launch
    return run_ptx(text, "scale", [x, y, np.int32(n), np.float32(3)], **launch), y


def test_arrays_change_in_place_and_scalars_pass_by_value():
    run, y = scale(target="cuda:sm_90")
    np.testing.assert_array_equal(y, 3 * np.arange(100))
    assert run.executed == {} and run.memory == {"requests": 8, "bytes": 800, "sectors": 26}


def test_a_file_as_it_was_saved(tmp_path):
    (path := tmp_path / "k.ptx").write_text(SCALE.replace("\n", "\r\n"), "utf-16")
    for given in path, "\ufeff" + SCALE.replace("\n", "\r\n"), SCALE.encode() + b"\0":
        assert scale(given)[1][-1] == 297


def test_arrays_that_overlap_do_so_for_the_kernel_too():
    x = np.arange(200, dtype="float32")
    scale(x=x, y=x), scale(x=x[:100], y=x[100:])
    np.testing.assert_array_equal(x, np.r_[3 * np.arange(100), 9 * np.arange(100)])
    turned = np.zeros((10, 10), "float32").T
    assert scale(y=turned)[1][1, 0] == 3


@pytest.mark.parametrize(
    "stride, nbytes, sectors", [(0, 4, 1), (1, 128, 4), (2, 128, 8), (9, 128, 32)]
)
def test_a_request_counts_distinct_bytes_and_whole_sectors(text, stride, nbytes, sectors):
    x, y = np.zeros((2, 320), "float32")
    memory = run_ptx(text, "strided", [x, y, np.int32(stride)], block=32).memory
    assert memory == {"requests": 2, "bytes": nbytes + 128, "sectors": sectors + 4}


def test_a_tuple_is_a_struct(text):
    run_ptx(text, "by_struct", [(np.int8(7), x := np.zeros(5, "float32"), np.int16(3))], block=32)
    assert x.tolist() == [7, 7, 7, 0, 0]


def test_calls_constants_and_local_arrays(text):
    run_ptx(text, "calls", [out := np.zeros(40, "int32")], block=40)
    cases = [[t // 2, t % 4 or t, *[(2, 3, 5, 7)[t % 4]] * 3][t % 5] for t in range(40)]
    assert out.tolist() == cases


def test_a_barrier_passes_without_threads_that_have_left_unless_it_is_strict(text):
    run_ptx(text, "leaves_early", [out := np.zeros(40, "int32")], block=96)
    assert out.tolist() == list(range(59, 19, -1))
    with pytest.raises(TensorizeError, match="divergent barrier: thread 40"):
        run_ptx(text, "leaves_early", [out], block=96, strict=True)


def test_tiles_of_a_warp_and_shuffles_in_two_branches(text):
    run_ptx(text, "in_tiles", [out := np.zeros((2, 32), "int32")], block=32)
    t = np.arange(32)
    np.testing.assert_array_equal(
        out[0], 64 * (t // 8) + 28 + 1000 * (2 + (t < 30)) + 10000 * (t // 8 == 1)
    )
    np.testing.assert_array_equal(out[1], np.where(t % 2, 1 - t, t + 1))


def test_copies_may_signal_an_mbarrier(text):
    x, y = np.arange(512, dtype="int32").reshape(2, 64, 4)
    run_ptx(text, "by_barrier", [x, y, np.int32(1)], block=64)
    np.testing.assert_array_equal(y, x[::-1])
    with pytest.raises(TensorizeError, match="read before its barrier completes"):
        run_ptx(text, "by_barrier", [x, y, np.int32(0)], block=64)


def test_a_clusters_blocks_reach_each_other_only_between_its_barriers(text):
    out = np.zeros((8, 32), "int32")
    run_ptx(text, "neighbours", [out, np.int32(0)], grid=8, block=32)
    assert (np.arange(8) ^ 1 == out.T).all()
    for skipped, words in (1, "may not have started"), (2, "has ended|ends while"):
        with pytest.raises(TensorizeError, match=rf"at line \d+.*({words})"):
            run_ptx(text, "neighbours", [out, np.int32(skipped)], grid=8, block=32)
    run_ptx(text, "sends", [out], grid=2, block=32)
    assert (out[:2] == np.arange(32) + np.c_[[1100, 0]]).all()


def test_tensor_maps_are_arguments(text):
    x, y = np.arange(16 * 64, dtype="float32").reshape(16, 64), np.ones((6, 32), "float32")
    maps = [tensorize.TensorMap(array, (8, 32), swizzle=128) for array in (x, y)]
    assert run_ptx(text, "adds_a_box", maps).memory["bytes"] == 14 * 128
    np.testing.assert_array_equal(y, 1 + x[4:10, 32:])


def line_of(words):
    return SCALE[: SCALE.index(words)].count("\n") + 1


@pytest.mark.parametrize(
    "old, new, words",
    [
        (
            "mul.f32",
            "tex.1d.f32",
            f"line {line_of('mul.f32')} .*not know the PTX instruction `tex.1d.f32`",
        ),
        ("mul.f32", "mul.fast.f32", "not know the PTX instruction `mul.fast.f32`"),
        ("%f0, %f1;", "%f0, %f7;", f"line {line_of('mul.f32')} .*`%f7` is not declared"),
        ("%f0, %f1;", "%f0;", "`mul.f32` lacks an operand"),
        ("%f0, %f1;", "%f0, %f1", f"line {line_of('mul.f32')} .*semicolon"),
        ("END:", "", "`END` is not declared"),
        ("  ret;\n}\n", "  re", "may have been cut"),
        (".target sm_80", "", "must start with"),
        ("sm_80", "sm_90a", "for sm_90a, and sm_80 cannot run it"),
        ("ret;", "wgmma.fence.sync.aligned;", "sm_80 has no `wgmma`"),
        ("ret;", "bra END;", r"line \d+.*never ends"),
        ("ret;", "trap;", "trapped"),
        ("[%rd1]", "[%rd1+4]", f"line {line_of('st.global')} .*at offset 400 of argument 1"),
        ("[%rd1]", "[%r0]", "far outside every buffer"),
        ("%rd1, %r0, 4", "%rd1, %r0, 0", f"line {line_of('st.global')} .*race in argument 1"),
    ],
)
def test_a_faulty_text_is_named(old, new, words):
    with pytest.raises(TensorizeError, match=words):
        scale(SCALE.replace(old, new), target="a100")


@pytest.mark.parametrize(
    "change, words",
    [
        ({"arguments": [np.zeros(4)] * 3}, "takes 4 arguments, not 3"),
        ({"arguments": [np.zeros(4)] * 4}, "argument 2 has 4 bytes, and is given 8"),
        ({"arguments": [np.zeros(4), np.zeros(4), 4, 3.0]}, r"Argument 2 is a int.*np\.int32"),
        ({"arguments": [np.zeros(8)[::2]] * 4}, "has gaps"),
        ({"arguments": np.zeros(4)}, "as a list"),
        ({"kernel": "other"}, "no kernel 'other'. Its kernels are: scale"),
        ({"text": None}, "NoneType is not PTX"),
        ({"target": "rocm:gfx942"}, "for NVIDIA's chips"),
        ({"target": "cuda:sm_30"}, "older"),
        ({"grid": "4"}, "whole numbers"),
        ({"grid": 0}, "would refuse"),
        ({"block": (64, 32)}, "would refuse"),
        ({"cluster": 2}, "in clusters of"),
        ({"shared_bytes": 200 << 10}, "would refuse it 204800 bytes"),
        ({"timeout": -1}, "seconds above 0"),
    ],
)
def test_a_faulty_call_is_named(change, words):
    arguments = [np.zeros(4, "float32"), np.zeros(4, "float32"), np.int32(4), np.float32(1)]
    with pytest.raises(TensorizeError, match=words):
        run_ptx(**{"text": SCALE, "kernel": "scale", "arguments": arguments} | change)


def test_a_loop_that_keeps_changing_is_ended_by_the_timeout(text):
    with pytest.raises(TensorizeError, match=r"at line \d+.*timeout"):
        run_ptx(text, "counts_for_ever", [np.zeros(1, "uint64")], timeout=0.2)


def test_a_fault_leaves_the_array_and_its_neighbours_as_they_were():
    whole = np.ones(300, "float32")
    with pytest.raises(TensorizeError, match="of argument 1"):
        scale(x=np.zeros(128, "float32"), y=whole[100:200], n=128)
    assert (whole == 1).all()


COUNTING = """extern "C" __global__ void count(int* total) {
  int unused;
  asm volatile("atom.global.add.s32 %0, [%1], 1;" : "=r"(unused) : "l"(total) : "memory");
}"""


def test_what_nvcc_makes_of_a_statement_that_is_not_volatile_is_what_runs():
    totals = []
    for source in (COUNTING, COUNTING.replace(" volatile", "").replace(' : "memory"', "")):
        run_ptx(ptx_for(source), "count", [total := np.zeros(1, "int32")], grid=1, block=32)
        totals.append(int(total[0]))
    assert totals == [32, 0]
