"""Kernels for Triton to compile. This runs in a process of its own, since Triton brings an LLVM.

Each line of its input asks for one kernel, as JSON, and a line of its output answers.
"""

import json
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def gemm(a, b, c, m, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, B_ROWS: tl.constexpr):
    rows = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    columns, depth = tl.program_id(1) * N + tl.arange(0, N)[None, :], tl.arange(0, K)
    sums = tl.zeros((M, N), c.dtype.element_ty)
    for start in range(0, k, K):
        along, down = start + depth[None, :], start + depth[:, None]
        left = tl.load(a + rows * k + along, (rows < m) & (along < k), 0.0)
        place = columns * k + down if B_ROWS else down * n + columns
        right = tl.load(b + place, (down < k) & (columns < n), 0.0)
        sums = tl.dot(left, right, sums, out_dtype=c.dtype.element_ty)
    tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


@triton.jit
def described_gemm(
    a, b, c, m, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, ROLES: tl.constexpr
):
    """It makes its own tensor maps."""
    a = tl.make_tensor_descriptor(a, [m, k], [k, 1], [M, K])
    b = tl.make_tensor_descriptor(b, [k, n], [n, 1], [K, N])
    c = tl.make_tensor_descriptor(c, [m, n], [n, 1], [M, N])
    row, column = tl.program_id(0) * M, tl.program_id(1) * N
    sums = tl.zeros((M, N), tl.float32)
    for step in tl.range(tl.cdiv(k, K), warp_specialize=ROLES):
        sums = tl.dot(a.load([row, step * K]), b.load([step * K, column]), sums)
    c.store([row, column], sums)


@triton.jit
def scaled_gemm(
    a, a_scales, b, b_scales, c, k, N: tl.constexpr, K: tl.constexpr, FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    PACKED: tl.constexpr = 2 if FORMAT == "e2m1" else 1
    rows, columns = tl.arange(0, 128)[:, None], tl.arange(0, N)
    depth, blocks = tl.arange(0, K // PACKED), tl.arange(0, K // BLOCK)[None, :]
    sums = tl.zeros((128, N), tl.float32)
    for start in range(0, k, K):
        left = tl.load(a + (rows * k + start) // PACKED + depth[None, :])
        right = tl.load(b + (columns[None, :] * k + start) // PACKED + depth[:, None])
        of_left = tl.load(a_scales + (rows * k + start) // BLOCK + blocks)
        of_right = tl.load(b_scales + (columns[:, None] * k + start) // BLOCK + blocks)
        sums = tl.dot_scaled(left, of_left, FORMAT, right, of_right, FORMAT, sums)
    tl.store(c + rows * N + columns[None, :], sums)


@triton.jit
def attention(q, k, v, out, length, scale, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    """Causal, with the softmax computed as the keys go by."""
    head, first = tl.program_id(1) * length * D, tl.program_id(0) * M
    rows, depth = first + tl.arange(0, M)[:, None], tl.arange(0, D)[None, :]
    queries = tl.load(q + head + rows * D + depth, rows < length, 0.0)
    most, total = tl.full((M,), -float("inf"), tl.float32), tl.zeros((M,), tl.float32)
    sums = tl.zeros((M, D), tl.float32)
    for start in range(0, first + M, N):
        keys = start + tl.arange(0, N)
        places, present = head + keys[:, None] * D + depth, keys[:, None] < length
        scores = tl.dot(queries, tl.trans(tl.load(k + places, present, 0.0))) * scale
        scores = tl.where(keys[None, :] <= rows, scores, -float("inf"))
        before, most = most, tl.maximum(most, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - most[:, None]), tl.exp(before - most)
        total = total * shrink + tl.sum(weights, 1)
        values = tl.load(v + places, present, 0.0)
        sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None])
    tl.store(out + head + rows * D + depth, sums / total[:, None], rows < length)


@triton.jit
def row_statistics(x, normal, scanned, ordered, largest, totals, width, N: tl.constexpr):
    """Reductions, a scan, a sort and atomics."""
    columns = tl.arange(0, N)
    places, present = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + places, present, 0.0).to(tl.float32)
    centred = tl.where(present, row - tl.sum(row) / width, 0)
    tl.store(normal + places, centred * tl.rsqrt(tl.sum(centred * centred) / width), present)
    tl.store(scanned + places, tl.cumsum(row), present)
    tl.store(ordered + places, tl.sort(tl.where(present, row, float("inf"))), present)
    tl.store(largest + tl.program_id(0), tl.argmax(row, 0))
    tl.atomic_add(totals + columns, row, present)


@triton.jit
def sum_under_lock(x, total, lock, N: tl.constexpr):
    columns = tl.arange(0, N)
    row = tl.load(x + tl.program_id(0) * N + columns)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + columns, tl.load(total + columns) + row)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def compiled(kernel, chip, types, constants, **options):
    function = globals()[kernel]
    signature = dict(
        zip(function.arg_names, [*types, *["constexpr"] * len(constants)], strict=True)
    )
    # As Triton's launcher tells it for aligned pointers, and for sizes that are multiples of 16.
    aligned = {(at,): [["tt.divisibility", 16]] for at, x in enumerate(types) if x != "fp32"}
    if isinstance(chip, str):  # tensors of under 2 GB, which AMD's buffer instructions then reach
        aligned |= {
            (at,): [*aligned[at,], ["tt.pointer_range", 32]]
            for at, x in enumerate(types)
            if "*" in x
        }
    target = GPUTarget("cuda", chip, 32) if isinstance(chip, int) else GPUTarget("hip", chip, 64)
    made = triton.compile(ASTSource(function, signature, constants, aligned), target, options)
    facts = made.metadata
    return {
        "text": made.asm["ptx" if isinstance(chip, int) else "llir"],
        "threads": facts.num_warps * target.warp_size,
        "shared_bytes": facts.shared,
        "scratch_bytes": getattr(facts, "global_scratch_size", 0),
    }


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(compiled(**json.loads(line))), flush=True)
