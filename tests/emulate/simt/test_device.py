"""Each fault is provoked by one kernel, beside a twin that differs only in being right."""

import functools

import numpy as np
import pytest
from support.cuda_kernels import CudaProgram

from tensorize.emulate.simt.arguments import Memory, Span
from tensorize.emulate.simt.device import KernelFault, Launch, run

HELPERS = r"""
#include <cassert>
#define COPY(to, from, n) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" \
    :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(n))
#define COMMIT asm volatile("cp.async.commit_group;")
#define WAIT(n) asm volatile("cp.async.wait_group %0;" :: "n"(n))
__device__ int load_matrix(const void* row) {
  int value;
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
               : "=r"(value) : "r"((unsigned)__cvta_generic_to_shared(row)));
  return value;
}
"""
# Its address is hidden, so that the compiler keeps every access.
HEAD = """int t = threadIdx.x; __shared__ alignas(16) int whole[256]; int* s = whole;
  asm volatile("" : "+l"(s));"""
FILL = "for (int i = t; i < 256; i += 64) s[i] = i; __syncthreads();"
# BAD is 1 in the faulty kernel and 0 in its twin. Blocks have 64 threads; `in` has 256 ints.
CASES = {
    "read_past_end": ("out-of-bounds", "out[t] = in[192 + t + BAD];"),
    "write_before_start": ("out-of-bounds", "out[t - BAD] = 1;"),
    "into_next_argument": ("out-of-bounds", "out[t] = in[t + 256 * BAD];"),
    "wild_pointer": ("out-of-bounds", "out[t] = *(BAD ? (int*)64 : in);"),
    "past_shared": ("out-of-bounds", "(s + 192)[t + BAD] = 1;"),
    "into_next_shared": (
        "out-of-bounds",
        "__shared__ volatile int next[256]; next[t] = 0; (s + 256 * BAD)[t] = 1;",
    ),
    "past_dynamic": ("out-of-bounds", "extern __shared__ int d[]; d[t + BAD] = 1;"),
    "past_local": ("out-of-bounds", "volatile int own[4] = {t}; out[t] = own[t % 4 + BAD];"),
    "copy_past_source": ("out-of-bounds", "COPY(s + 4 * t, in + 256, 16 * BAD); COMMIT; WAIT(0);"),
    "write_input": ("read-only", "(BAD ? in : out)[t] = 1;"),
    "misaligned_vector": ("misaligned", "((int4*)out)[t] = *(int4*)(in + 2 * BAD);"),
    "misaligned_store": ("misaligned", "*(int2*)(s + 2 * t + BAD) = make_int2(t, t);"),
    "misaligned_copy": ("misaligned", "COPY(s + 4 * t, in + BAD, 16); COMMIT; WAIT(0);"),
    "misaligned_matrix": ("misaligned", FILL + "out[t] = load_matrix(s + t % 8 * 4 + BAD);"),
    "unwritten": ("unwritten", "s[t] = t; __syncthreads(); out[t] = s[t + BAD];"),
    "unwritten_byte": ("unwritten", "((char*)s)[4 * t] = 1; out[t] = BAD ? s[t] : 0;"),
    "no_wait": ("not-awaited", "COPY(s + 4 * t, in, 16); COMMIT; WAIT(BAD); out[t] = s[4 * t];"),
    "no_commit": (
        "not-awaited",
        "COPY(s + 4 * t, in, 16); if (!BAD) COMMIT; WAIT(0); out[t] = s[4 * t];",
    ),
    "wait_without_barrier": (
        "race",
        "COPY(s + 4 * t, in, 16); COMMIT; WAIT(0); if (!BAD) __syncthreads(); out[t] = s[0];",
    ),
    "read_after_write": ("race", "s[t] = t; if (!BAD) __syncthreads(); out[t] = s[t % 32];"),
    "write_after_read": (
        "race",
        FILL + "if (t < 32) out[t] = s[t + 32]; if (!BAD) __syncthreads(); s[t] = 0;",
    ),
    "write_after_write": ("race", "s[0] = BAD ? t : 7;"),
    "within_warp": ("race", "s[t] = t; if (!BAD) __syncwarp(); out[t] = s[t & 32];"),
    "warp_barrier_for_block": (
        "race",
        "s[t] = t; if (BAD) __syncwarp(); else __syncthreads(); out[t] = s[0];",
    ),
    "write_after_matrix_load": (
        "race",
        FILL + "out[t] = load_matrix(s + t % 8 * 4); if (!BAD) __syncthreads(); s[t] = 0;",
    ),
    "read_after_atomic": (
        "race",
        FILL + "atomicAdd(s, 1); if (!BAD) __syncthreads(); out[t] = s[0];",
    ),
    "global_without_barrier": (
        "race",
        "out[t] = t; if (!BAD) __syncthreads(); out[64 + t] = out[0];",
    ),
    "barrier_after_exit": ("divergence", "if (BAD && t == 40) return; __syncthreads();"),
    "two_barriers": (
        "divergence",
        "if (t < 32 * BAD) __syncthreads(); else { out[t] = 1; __syncthreads(); *s = 0; }",
    ),
    "global_write_after_write": ("race", "out[0] = BAD ? t : 7;"),
    "global_write_after_read": (
        "race",
        "if (t < 32) s[t] = out[t + 32]; if (!BAD) __syncthreads(); out[t] = t;",
    ),
    "flag_without_release": (
        "race",
        "if (!t) *s = 0; __syncthreads(); volatile int* flag = s; if (t == 40) { s[1] = 5;"
        "if (!BAD) __threadfence_block(); *flag = 1; } if (!t) { while (!*flag); out[0] = s[1]; }",
    ),
    "flag_that_is_not_volatile": (
        "race",
        "if (!t) *s = 0; __syncthreads(); if (t == 40) *(volatile int*)s = 1;"
        "if (!t) while (!(BAD ? +*s : +*(volatile int*)s)) __nanosleep(1);",
    ),
    "flag_that_is_never_set": ("endless", "if (!t) while (((volatile int*)out)[0] != BAD);"),
    "matrix_load_by_half": (
        "divergence",
        FILL + "if (t % 32 < 32 - 16 * BAD) out[t] = load_matrix(s);",
    ),
    "shuffle_mask_too_wide": (
        "divergence",
        "if (t % 32 < 16) out[t] = __shfl_xor_sync(BAD ? ~0u : 0xffff, t, 1); __syncthreads();",
    ),
    "divide_by_zero": ("operand", "out[t] = t / (in[0] + 1 - BAD);"),
    "assertion": ("trap", "assert(in[t] == BAD);"),
}
# Extra passes for two warps, by the rules in the CUDA programming guide.
CONFLICTS = {
    "consecutive": ("out[t] = s[t];", {}),
    "broadcast": ("out[t] = s[5];", {}),
    "bytes_of_one_word": ("out[t] = ((char*)s)[t];", {}),
    "stride_two": ("out[t] = s[2 * t];", {"load": 2}),
    "stride_eight": ("out[t] = s[t % 32 * 8];", {"load": 14}),
    "diverged": ("if (t % 2) out[t] = s[t]; out[t] = s[2 * t];", {"load": 2}),
    "vectors": ("((int4*)s)[t] = make_int4(t, t, t, t);", {}),
    "strided_store": ("s[4 * t] = 0;", {"store": 6}),
    "strided_copy": ("if (t < 32) COPY(s + 8 * t, in, 16); COMMIT; WAIT(0);", {"copy": 4}),
    "matrix_rows": ("out[t] = load_matrix(s + t % 8 * 4);", {}),
    "matrix_column": ("out[t] = load_matrix(s + t % 8 * 32);", {"matrix load": 14}),
}
BLAMED = ("ld", "st", "cp", "bar", "shfl", "div", "call", "setp", "$L")
OTHERS = {
    "sum_across_blocks": "out[t] += 1;",
    "wait_for_the_last_block": "if (!t) { atomicAdd(out, 1);"
    "while (atomicAdd(out, 0) < gridDim.x); }",
    "many_barriers": "for (int i = 0; i < 300000; ++i) { if (t == i % 2) s[0] = i; __syncthreads();"
    "out[t] = s[0]; __syncthreads(); }",
}


def kernel(name, body):
    return f'extern "C" __global__ void {name}(int* in, int* out) {{ {HEAD} {body} }}\n'


@functools.cache
def source():
    text = HELPERS
    for name, (_, body) in CASES.items():
        text += kernel(name, body.replace("BAD", "1"))
        text += kernel(f"{name}_twin", body.replace("BAD", "0"))
    text += "".join(kernel(name, FILL + body) for name, (body, _) in CONFLICTS.items())
    return text + "".join(kernel(name, body) for name, body in OTHERS.items())


@pytest.fixture(scope="module")
def program():
    return CudaProgram(source())


def launch(program, name, blocks=1, threads=64):
    given, out = np.zeros(256, "int32"), np.zeros(256, "int32")
    given.flags.writeable = False
    return program.launch(name, [blocks], [threads], 256, [given, out]), out


@pytest.mark.parametrize("name", CASES)
def test_the_fault_is_reported_with_its_line_and_the_twin_passes(program, name):
    launch(program, f"{name}_twin")
    with pytest.raises(KernelFault) as caught:
        launch(program, name)
    assert caught.value.kind == CASES[name][0]
    assert f"kernel {name} at line" in str(caught.value)
    assert program.blamed(caught.value).split(".")[0].split()[-1].startswith(BLAMED)


@pytest.mark.parametrize("name", CONFLICTS)
def test_bank_conflicts(program, name):
    assert launch(program, name)[0].conflicts == CONFLICTS[name][1]


def test_blocks_that_update_one_place_race(program):
    memory = Memory([1024])
    arguments = [Span(0, 0), *memory.spans]
    with pytest.raises(KernelFault, match="block 0 writes what this block reads"):
        run(memory, [Launch(program, "sum_across_blocks", [2], [64], 0, arguments)], threads=1)


def test_a_block_may_wait_for_one_that_has_not_started(program):
    assert launch(program, "wait_for_the_last_block", blocks=9)[1][0] == 9


def test_a_block_may_outlast_the_clock(program):
    assert list(launch(program, "many_barriers", threads=2)[1][:2]) == [299999] * 2


@pytest.mark.parametrize(
    "grid, block, shared, arguments",
    [
        ([0], [32], 0, 2),
        ([1, 70000], [32], 0, 2),
        ([1], [64, 32], 0, 2),
        ([1], [32], 1 << 18, 2),
        ([1], [32], 0, 1),
    ],
)
def test_a_launch_that_a_gpu_refuses(program, grid, block, shared, arguments):
    with pytest.raises(KernelFault) as caught:
        program.launch("consecutive", grid, block, shared, [np.zeros(256, "int32")] * arguments)
    assert caught.value.kind == "launch"


def test_launch_bounds_are_kept():
    bounded = CudaProgram('extern "C" __global__ void __launch_bounds__(32) k() {}')
    bounded.launch("k", [1], [32], 0, [])
    with pytest.raises(KernelFault, match="would refuse"):
        bounded.launch("k", [1], [64], 0, [])
