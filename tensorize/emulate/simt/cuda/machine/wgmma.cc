// wgmma, from the PTX ISA. Nothing here comes from the code generator's tables.
//
// A warp group's products are an engine, whose steps are its groups. The sums are written at once,
// and their registers are watched until the wait.
#include "descriptor.h"
#include "matrix.h"

namespace ptx {

struct TensorCores {
  unsigned engine, committed, retired, fences;
};
// A register's last group as an accumulator and as an operand, and the fence after which it was
// last written and last used.
struct Mark {
  unsigned summed, lent, written, used;
};
struct WarpGroups {
  TensorCores of[MAX_WARPS];
  std::vector<Mark> marks;
};

static TensorCores& cores_of(const Warp& warp) {
  return of_cluster<WarpGroups>().of[warp.number - warp.within % GROUP_WARPS];
}

static Mark* marks_of(const Warp& warp) {
  std::vector<Mark>& marks = of_cluster<WarpGroups>().marks;
  marks.resize(core->warps * machine->kernel->lasting);
  return marks.data() + warp.number * machine->kernel->lasting;
}

static void check_is_summed(const Step& x, const Mark& mark, const char* verb) {
  if (mark.summed > cores_of(x.warp).retired)
    x.act(), simt_fault(x.site(), "not-awaited",
                        "%s of an accumulator before the wait for its product", verb);
}

static void check_is_returned(const Step& x, const Mark& mark) {
  if (mark.lent > cores_of(x.warp).retired)
    x.act(), simt_fault(x.site(), "not-awaited",
                        "write of an operand's register before the wait for its product");
}

// These come before a step that touches a register of some product.
INSTRUCTION(watch_reads) {
  Mark* marks = marks_of(x.warp);
  for (int i = 0; i < x.count(); ++i) {
    Mark& mark = marks[x.instruction->operands[i]];
    check_is_summed(x, mark, "read"), mark.used = cores_of(x.warp).fences;
  }
  return DONE;
}

INSTRUCTION(watch_writes) {
  Mark* marks = marks_of(x.warp);
  for (int i = 0; i < x.count(); ++i) {
    Mark& mark = marks[x.instruction->operands[i]];
    check_is_returned(x, mark), mark = {0, 0, cores_of(x.warp).fences, cores_of(x.warp).fences};
  }
  return DONE;
}

// The assembler gives both ends of a move one register, so the first operand takes the others'
// marks.
INSTRUCTION(watch_move) {
  Mark *marks = marks_of(x.warp), moved{};
  check_is_returned(x, marks[x.instruction->operands[0]]);
  for (int i = 1; i < x.count(); ++i) {
    const Mark& from = marks[x.instruction->operands[i]];
    moved = {std::max(moved.summed, from.summed), 0, std::max(moved.written, from.written),
             std::max(moved.used, from.used)};
  }
  return marks[x.instruction->operands[0]] = moved, DONE;
}

static void lend(const Step& x, const Warp& warp, int operand, bool is_sum, unsigned step) {
  const int64_t slot = x.instruction->operands[operand];
  if (slot < 0) return;
  Mark& mark = marks_of(warp)[slot];
  const unsigned fences = cores_of(warp).fences;
  if (!fences) simt_fault(x.site(), "fence", "no register fence precedes the first product");
  // The assembler adds the fence that this lacks.
  if (core->launch->is_strict && (is_sum ? mark.used : mark.written) == fences)
    simt_fault(x.site(), "fence", "%s was touched after the last register fence",
               is_sum ? "an accumulator" : "an operand's register");
  if (!is_sum) check_is_summed(x, mark, "read");
  (is_sum ? mark.summed : mark.lent) = step;
}

// The operands are D, then A in four registers or as a descriptor, B's descriptor, and whether to
// add. After the options of every product come the sign, and whether A and B are MN-major.
//
// Warp w of the four has rows 16w to 16w + 15. With g = lane / 4 and t = lane % 4:
//   A: registers 0 and 2 are in row g, and 1 and 3 in row g + 8. The first two are word t of the
//      row's eight, and the others word t + 4.
//   D: each four elements are 8 columns: 2t and 2t + 1 of row g, then of row g + 8.
INSTRUCTION(wgmma) {
  if (!x.gather_warp_group()) return x.await(x.lanes == ALL ? Group::WARPS : Group::LANES);
  const Warp* const warps = &x.warp - x.warp.within % GROUP_WARPS;
  const Product p = product_of(x);
  const int of_d = x.option(D_REGISTERS), of_a = x.option(A_REGISTERS), own = SUMMATION + 6;
  auto held = [&](const Warp& warp, int operand) {
    const int64_t slot = x.instruction->operands[operand];
    return slot < 0 ? x.at(slot) : warp.registers[slot].lanes;
  };
  auto shared_by_all = [&](int operand, Word mask = ~Word(0)) {
    const Word first = held(*warps, operand)[0];
    for (unsigned t = 0; t < GROUP_WARPS * LANES; ++t)
      if ((held(warps[t / LANES], operand)[t % LANES] ^ first) & mask)
        simt_fault(x.site(), "descriptor",
                   "thread %u gives wgmma other descriptors than the first does",
                   warps->within * LANES + t);
    return first & mask;
  };
  TensorCores& cores = cores_of(x.warp);
  if (!cores.engine)
    cores.engine = new_engine("a wgmma of warp group %u", x.warp.within / GROUP_WARPS);
  const Event end{cores.engine, cores.committed + 1};

  uint32_t dense[256 * DEPTH_BYTES / 4];
  double a[64 * 32], b[256 * 32], sums[64 * 256];
  auto read = [&](char name, int operand, unsigned rows, bool is_across) {
    SharedMatrix(x, name, shared_by_all(operand), false, x.warp.block, {rows, is_across ? 2u : 0})
        .read((char*)dense, end);
  };
  if (of_a == 1) read('A', of_d, 64, x.option(own + 1));
  for (int w = 0; w < GROUP_WARPS && of_a > 1; ++w)
    for (int r = 0; r < of_a; ++r) {
      lend(x, warps[w], of_d + r, false, end.step);
      for (int l = 0; l < LANES; ++l)
        dense[(16 * w + l / 4 + r % 2 * 8) * 8 + r / 2 * 4 + l % 4] = held(warps[w], of_d + r)[l];
    }
  decode(p.a, dense, a, 64 * p.k);
  if (x.option(own) < 0) std::transform(a, a + 64 * p.k, a, std::negate<>());
  read('B', of_d + of_a, p.n, x.option(own + 2)), decode(p.b, dense, b, p.n * p.k);

  const bool adds = shared_by_all(of_d + of_a + 1, 1);
  auto place = [n = p.n](int l, int i) {
    return (l / 4 + i / 2 % 2 * 8) * n + i / 4 * 8 + l % 4 * 2 + i % 2;
  };
  for (int w = 0; w < GROUP_WARPS; ++w) {
    for (int r = 0; r < of_d; ++r) lend(x, warps[w], r, true, end.step);
    if (adds) read_sums(x, warps[w], 0, of_d, p.c, sums + 16 * w * p.n, place);
  }
  if (!adds) std::fill_n(sums, 64 * p.n, 0);
  multiply(summation_at(x, SUMMATION), p, a, b, sums);
  for (int w = 0; w < GROUP_WARPS; ++w)
    write_sums(x, warps[w], of_d, p.c, sums + 16 * w * p.n, place);
  return count_product("wgmma", p), DONE;
}

#define BY_WARP_GROUP(name, ...)                                                              \
  INSTRUCTION(name) {                                                                         \
    if (!x.gather_warp_group()) return x.await(x.lanes == ALL ? Group::WARPS : Group::LANES); \
    TensorCores& cores = cores_of(x.warp);                                                    \
    __VA_ARGS__;                                                                              \
    return DONE;                                                                              \
  }
BY_WARP_GROUP(wgmma_fence, ++cores.fences)
BY_WARP_GROUP(wgmma_commit, ++cores.committed)
BY_WARP_GROUP(wgmma_wait,
              cores.retired = std::max<int64_t>(cores.retired, cores.committed - x.option(0));
              if (cores.engine) observe({cores.engine, cores.retired}))

}  // namespace ptx
