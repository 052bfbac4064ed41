"""Hopper's instructions as CUDA macros, for kernels that tests write by hand."""

import subprocess

from tensorize.targets.cuda import tools

HEADER = r"""
#include <cuda.h>
#define KERNEL extern "C" __global__ void
#define MAP const __grid_constant__ CUtensorMap
#define AT(p) "r"((unsigned)__cvta_generic_to_shared(p))
#define PTX(text) asm volatile(text ";" ::: "memory")
#define INIT(b, n) asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: AT(b), "r"(n))
#define ARRIVE(b) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: AT(b))
#define EXPECT(b, n) \
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: AT(b), "r"(n))
#define WAIT(b, parity) asm volatile("{\n.reg .pred P1;\nAGAIN:\n" \
  "mbarrier.try_wait.parity.shared::cta.b64 P1, [%0], %1;\n@P1 bra DONE;\nbra AGAIN;\nDONE:\n}" \
  :: AT(b), "r"(parity))
#define TRY(b, parity) asm volatile( \
  "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%0], %1; }" :: AT(b), "r"(parity))
#define LOAD(to, map, b, x, y) asm volatile( \
  "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" \
  " [%0], [%1, {%3, %4}], [%2];" :: AT(to), "l"(&map), AT(b), "r"(x), "r"(y))
#define STORE(map, from, x, y) asm volatile( \
  "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" \
  :: "l"(&map), AT(from), "r"(x), "r"(y))
#define BAR(how, name, threads) asm volatile("bar." #how " %0, %1;" :: "r"(name), "r"(threads))
#define PROXY_FENCE PTX("fence.proxy.async.shared::cta")
#define FENCE PTX("wgmma.fence.sync.aligned")
#define COMMIT PTX("wgmma.commit_group.sync.aligned")
#define RETIRE(n) PTX("wgmma.wait_group.sync.aligned " #n)
#define DESCRIBE(p, fields) \
  ((fields) + (((unsigned)__cvta_generic_to_shared(p) & 0x3ffff) >> 4))
typedef unsigned long long u64;
__device__ bool elected() {
  int chosen = 0;
  asm volatile("{ .reg .b32 %%rx; .reg .pred %%px; elect.sync %%rx|%%px, %1;"
               "@%%px mov.s32 %0, 1; }" : "+r"(chosen) : "r"(~0u));
  return chosen;
}
"""


def assert_nvcc_accepts(source, folder):
    (folder / "k.cu").write_text(source)
    command = [tools.nvcc((12, 4)).path, "-cubin", "-gencode=arch=compute_90a,code=sm_90a", "k.cu"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
