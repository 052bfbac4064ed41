"""C programs that call an emitted kernel, with no TVM."""

import numpy as np
import pytest
from support.small_models import relax_model, small_integers
from tvm import relax

import tensorize
from tensorize.emulate import qemu_tools
from tensorize.targets.platforms import VECTOR_BITS

PRODUCT = r"""
#include <stdio.h>
#include "kernel.h"
enum { M = 131, N = 259, K = 67 };
static float a[M][K], b[K][N], c[M][N];

int main(void) {
  for (int k = 0; k < K; k++) {
    for (int i = 0; i < M; i++) a[i][k] = (i * 3 + k) % 7 - 3;
    for (int j = 0; j < N; j++) b[k][j] = (j + k * 5) % 9 - 4;
  }
  int status = tensorize_kernel(a[0], b[0], c[0]), wrong = 0;
  for (int i = 0; i < M; i += 5)
    for (int j = 0; j < N; j++) {
      int sum = 0;
      for (int k = 0; k < K; k++) sum += a[i][k] * b[k][j];
      wrong += c[i][j] != sum;
    }
  printf("%s %d\n", status == TENSORIZE_UNSUPPORTED ? "unsupported" : "ran", status ? 0 : wrong);
}
"""
# The caller keeps a value in d8, has no flag set, and leaves ZA for the callee to save.
CALLER = r"""
#include <stdio.h>
#include <string.h>
#include "kernel.h"
#define SME ".arch_extension sme\n"
static float a[81], b[81], c[81];
static _Alignas(16) uint8_t row[256], saved[256 * 256];

int main(void) {
  uint64_t bytes, d8, flags, pending, mode;
  asm(SME "rdsvl %0, #1" : "=r"(bytes));
  _Alignas(16) struct { void *buffer; uint64_t slices; } block = {saved, bytes};
  memset(row, 0x5a, sizeof row);
  asm volatile(SME "smstart za\n mov w12, #15\n ldr za[w12, 0], [%0]\n msr tpidr2_el0, %1\n"
               "fmov d8, %2\n msr fpsr, xzr" : : "r"(row), "r"(&block), "r"(42L) : "x12", "memory");
  tensorize_kernel(a, b, c);
  asm volatile(SME "fmov %0, d8\n mrs %1, fpsr\n mrs %2, tpidr2_el0\n mrs %3, svcr"
               : "=r"(d8), "=r"(flags), "=r"(pending), "=r"(mode));
  printf("%lu %lu %lu %lu %d\n", d8, flags, pending, mode, memcmp(saved + 15 * bytes, row, bytes));
}
"""
TWO_KERNELS = r"""
#include <stdio.h>
#include "kernel.h"
int second(const int64_t *, float *);

int main(void) {
  int64_t ids[5] = {0, 1, 2, 3, 4};
  float out[5 * 6], again[5 * 6];
  printf("%d %d", tensorize_kernel(ids, out), second(ids, again));
  ids[2] = 10;
  printf(" %d", second(ids, (float[5 * 6]){0}) == TENSORIZE_BAD_VALUE);
  for (int i = 0; i < 5 * 6; i++) printf(" %g", out[i] + again[i]);
}
"""


def program_of(folder, source, *objects):
    (folder / "main.c").write_text(source)
    flags = ["-O1", "-Wall", "-Werror", "-lm", "-o", "main"]
    qemu_tools.compiler().run("main.c", "kernel.o", *objects, *flags, cwd=folder)
    return folder / "main"


def output_of(program, cpu):
    done = qemu_tools.qemu().run(cpu, program)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("chip", ["sme2", "neon"])
def test_a_c_program_gets_the_right_answer_or_a_status(chip, tmp_path):
    tensorize.compile("mk,kn->mn", f"aarch64:{chip}", sizes="m=131,n=259,k=67", emit=tmp_path)
    assert [path.name for path in tmp_path.glob("*.o")] == ["kernel.o"]
    program = program_of(tmp_path, PRODUCT)
    for bits in VECTOR_BITS if chip == "sme2" else ():
        assert output_of(program, qemu_tools.qemu().sme_cpu(bits)) == ["ran", "0"]
    assert output_of(program, "neoverse-n1") == ["ran" if chip == "neon" else "unsupported", "0"]


def test_the_caller_sees_the_ordinary_abi(tmp_path):
    tensorize.compile("mk,kn->mn", "aarch64:sme", sizes="m=9,n=9,k=9", emit=tmp_path)
    cpu = qemu_tools.qemu().sme_cpu(256)
    assert output_of(program_of(tmp_path, CALLER), cpu) == ["42", "0", "0", "0", "0"]


def test_weights_and_index_checks_come_along_and_two_kernels_link(tmp_path):
    table, weight = small_integers((10, 7)), small_integers((7, 6), seed=1)

    def body(_, ids):
        return relax.op.matmul(relax.op.take(relax.const(table), ids, 0), relax.const(weight))

    tensorize.compile(relax_model(body, {"ids": np.arange(5)}), "aarch64:sme2", emit=tmp_path)
    compiler = qemu_tools.compiler()
    rename = ["--redefine-sym", "tensorize_kernel=second", "kernel.o", "second.o"]
    compiler.run_tool(compiler.run("-print-prog-name=objcopy"), *rename, cwd=tmp_path)
    words = output_of(program_of(tmp_path, TWO_KERNELS, "second.o"), "max")
    assert words[:3] == ["0", "0", "1"]
    np.testing.assert_array_equal(np.array(words[3:], float), 2 * (table[:5] @ weight).ravel())
