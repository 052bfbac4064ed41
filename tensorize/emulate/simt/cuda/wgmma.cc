// wgmma, from the PTX ISA. Nothing here comes from the code generator's tables.
//
// A warp group's products are an engine, whose steps are its groups. Sums stay here, out of the
// kernel's sight, until the wait for the last product that adds to them.
#include <algorithm>
#include <cstdio>
#include <vector>

#include "descriptor.h"

namespace ptx {

// Warp w of the four has rows 16w to 16w + 15. With g = lane / 4 and t = lane % 4:
//   A: registers 0 and 2 are in row g, and 1 and 3 in row g + 8. The first two are word t of the
//      row's eight, and the others word t + 4.
//   D: each four registers are 8 columns: 2t and 2t + 1 of row g, then of row g + 8.
static unsigned first_row(unsigned thread) { return thread / 32 * 16 + thread % 32 / 4; }
static unsigned place_in_a(unsigned thread, unsigned i) {
  return (first_row(thread) + i % 2 * 8) * 8 + i / 2 * 4 + thread % 4;
}
static unsigned place_in_d(unsigned thread, unsigned i, unsigned n) {
  return (first_row(thread) + i / 2 % 2 * 8) * n + i / 4 * 8 + thread % 4 * 2 + i % 2;
}

struct PendingSums {
  Product product;
  unsigned group;
  // The address of each thread's registers, and the sums as [m][n].
  std::vector<Word> registers;
  std::vector<uint32_t> values;
};
struct LentOperand {
  unsigned group;
  Word address;
};
struct TensorCores {
  unsigned engine, committed;
  std::vector<PendingSums> sums;
  std::vector<LentOperand> operands;
};

static TensorCores& own_cores() {
  struct All {
    TensorCores of[WARP_GROUPS];
  };
  TensorCores& cores = of_block<All>().of[simt_thread() / WARP_GROUP];
  if (!cores.engine) {
    char name[64];
    snprintf(name, sizeof name, "a wgmma of warp group %u", simt_thread() / WARP_GROUP);
    cores.engine = simt_new_engine(name);
  }
  return cores;
}

struct Issue {
  const Word* operands;
  simt_site site;
  Product product;
  bool a_in_registers;
};

static const Word* operands_of(void* const* threads, unsigned t) {
  return ((const Issue*)threads[t])->operands;
}

// Products of one shape may follow each other on the same registers with no wait.
static PendingSums& sums_for(TensorCores& cores, void* const* threads) {
  const auto [first, site, product, _] = *(const Issue*)threads[0];
  const unsigned count = product.n / 2;
  for (PendingSums& sums : cores.sums) {
    bool same = sums.product.n == product.n && sums.product.k == product.k;
    for (unsigned t = 0; t < WARP_GROUP && same; ++t)
      same = !memcmp(&sums.registers[t * count], operands_of(threads, t), count * sizeof(Word));
    if (same) return sums;
  }
  PendingSums& sums = cores.sums.emplace_back();
  sums.product = product, sums.values.resize(WARP_GROUP * count);
  for (unsigned t = 0; t < WARP_GROUP; ++t) {
    const Word* registers = operands_of(threads, t);
    sums.registers.insert(sums.registers.end(), registers, registers + count);
    for (unsigned i = 0; i < count; ++i) {
      const uint32_t* own = (const uint32_t*)registers[i];
      if (!simt_is_register(own))
        simt_fault(site, "operand", "wgmma's accumulators must be local variables");
      simt_lend_register(own, SIMT_WRITE, site);
      sums.values[place_in_d(t, i, product.n)] = *own;
    }
  }
  return sums;
}

static void negate(char* dense, unsigned rows, Type type) {
  const unsigned size = bits_of(type) / 8;
  for (unsigned top = size - 1; top < rows * DEPTH_BYTES; top += size) dense[top] ^= 0x80;
}

static void issue(void* const* threads) {
  const auto [first, site, product, a_in_registers] = *(const Issue*)threads[0];
  // The operands after the accumulators: A, B, whether to add, two signs, and what is transposed.
  const unsigned at_a = product.n / 2, at_b = at_a + (a_in_registers ? 4 : 1);
  const bool has_signs = product.c == Type::f32, has_majors = bits_of(product.a) == 16;
  const unsigned end = at_b + 2 + 2 * has_signs + has_majors * (2 - a_in_registers);
  for (unsigned t = 1, from = a_in_registers ? at_b : at_a; t < WARP_GROUP; ++t)
    if (!std::equal(first + from, first + end, operands_of(threads, t) + from))
      simt_fault(site, "descriptor", "thread %u gives wgmma other descriptors than the first does",
                 simt_thread() + t);
  const int sign_a = has_signs ? first[at_b + 2] : 1, sign_b = has_signs ? first[at_b + 3] : 1;

  TensorCores& cores = own_cores();
  const simt_event group{cores.engine, cores.committed + 1};
  alignas(4) char a[64 * DEPTH_BYTES], b[256 * DEPTH_BYTES];
  if (!a_in_registers)
    SharedMatrix('A', first[at_a], 64, has_majors && first[end - 2], site).read(a, group);
  for (unsigned t = 0; t < WARP_GROUP && a_in_registers; ++t)
    for (unsigned i = 0; i < 4; ++i) {
      const Word* own = operands_of(threads, t);
      ((uint32_t*)a)[place_in_a(t, i)] = own[at_a + i];
      if (!simt_is_register((const void*)own[end + i])) continue;
      simt_lend_register((const void*)own[end + i], SIMT_READ, site);
      cores.operands.push_back({group.step, own[end + i]});
    }
  SharedMatrix('B', first[at_b], product.n, has_majors && first[end - 1], site).read(b, group);
  if (sign_a != sign_b) negate(a, 64, product.a);

  PendingSums& sums = sums_for(cores, threads);
  sums.group = group.step;
  if (!first[at_b + 1]) std::fill(sums.values.begin(), sums.values.end(), 0);
  multiply_by_warp_group(product, a, b, sums.values.data());
}

void wgmma(Word* operands, simt_site site, Product product, bool a_in_registers) {
  Issue own{operands, site, product, a_in_registers};
  simt_group_collective(issue, &own, WARP_GROUP, site);
}

void wgmma_fence(simt_site site) {
  simt_fence_registers();
  simt_group_collective([](void* const*) {}, nullptr, WARP_GROUP, site);
}

void wgmma_commit(simt_site site) {
  simt_group_collective([](void* const*) { ++own_cores().committed; }, nullptr, WARP_GROUP, site);
}

static void retire(void* const* threads) {
  TensorCores& cores = own_cores();
  const unsigned complete = cores.committed - std::min(cores.committed, *(uint32_t*)threads[0]);
  simt_observe({cores.engine, complete});
  auto operand = cores.operands.begin();
  for (; operand != cores.operands.end() && operand->group <= complete; ++operand)
    simt_return_register((const void*)operand->address);
  cores.operands.erase(cores.operands.begin(), operand);
  for (auto sums = cores.sums.begin(); sums != cores.sums.end();) {
    if (sums->group > complete) {
      ++sums;
      continue;
    }
    const Word* address = sums->registers.data();
    for (unsigned t = 0, n = sums->product.n; t < WARP_GROUP; ++t)
      for (unsigned i = 0; i < n / 2; ++i, ++address) {
        *(uint32_t*)*address = sums->values[place_in_d(t, i, n)];
        simt_return_register((const void*)*address);
      }
    sums = cores.sums.erase(sums);
  }
}

void wgmma_wait(uint32_t groups_left, simt_site site) {
  simt_group_collective(retire, &groups_left, WARP_GROUP, site);
}

}  // namespace ptx
