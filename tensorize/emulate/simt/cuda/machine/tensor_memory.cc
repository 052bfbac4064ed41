// tcgen05's allocations, loads and stores, from the PTX ISA.
#include "tensor_memory.h"

#include <memory>

namespace ptx {

constexpr unsigned UNIT = 32, STRIP = 16;

struct TensorMemory {
  uint32_t words[TENSOR_LANES][TENSOR_COLUMNS];
  Cell cells[TENSOR_LANES / STRIP][TENSOR_COLUMNS];
  // A bit for each unit of columns that is allocated.
  uint32_t taken;
  bool is_relinquished;
  simt_site allocation;
};
struct Tensors {
  std::unique_ptr<TensorMemory> of[MAX_BLOCKS];
  struct {
    unsigned engine, closed;
  } work[MAX_WARPS][3];
};

static TensorMemory& memory_of(unsigned block) {
  auto& memory = of_cluster<Tensors>().of[block];
  if (!memory) start_tracking(), memory.reset(new TensorMemory());
  return *memory;
}

Event open_step(const Step& x, Work work) {
  constexpr const char* NAMES[] = {"ld", "st", "mma or cp"};
  auto& [engine, closed] = of_cluster<Tensors>().work[x.warp.number][work];
  if (!engine) engine = new_engine("a tcgen05.%s of warp %u", NAMES[work], x.warp.within);
  return {engine, closed + 1};
}

Event close_step(const Step& x, Work work) {
  const Event step = open_step(x, work);
  return ++of_cluster<Tensors>().work[x.warp.number][work].closed, step;
}

static uint32_t units_of(unsigned column, unsigned count) {
  return (1u << (column + count + UNIT - 1) / UNIT) - (1u << column / UNIT);
}

// A warp's products keep their order, and so do its loads and stores, but for a load after a store.
static void check_cell(const Step& x, Cell& cell, unsigned column, Mode mode, unsigned own,
                       unsigned in_order, PackedEvent& passed) {
  auto check = [&](PackedEvent other, const char* doing) {
    if (!other || other == passed || other % MAX_ENGINES == own || other % MAX_ENGINES == in_order)
      return;
    if (!is_over(other))
      simt_fault(x.site(), mode == READ ? "not-awaited" : "reused",
                 "this %s column %u of tensor memory with no wait for %s, which may still be %s it",
                 mode == READ ? "reads"
                 : own        ? "writes"
                              : "frees",
                 column, engine_name(other), doing);
    passed = other;
  };
  check(cell.write, "writing");
  for (unsigned i = 0; i < Cell::READS && mode != READ; ++i) check(cell.reads[i], "reading");
}

uint32_t* reach_tensor(const Step& x, unsigned block, uint32_t address, unsigned lanes,
                       unsigned columns, Mode mode, Work work) {
  TensorMemory& memory = memory_of(block);
  const unsigned lane = address >> 16, first = address & 0xffff;
  if (lane % STRIP || lane + lanes > TENSOR_LANES || first + columns > TENSOR_COLUMNS ||
      units_of(first, columns) & ~memory.taken)
    simt_fault(x.site(), "out-of-bounds",
               "%u lanes from %u and %u columns from %u are not all in allocated tensor memory",
               lanes, lane, columns, first);
  const Event end = open_step(x, work);
  const unsigned in_order = work == STORES ? open_step(x, LOADS).engine : 0;
  PackedEvent passed = 0;
  for (unsigned strip = lane / STRIP; strip < (lane + lanes) / STRIP; ++strip)
    for (unsigned column = first; column < first + columns; ++column) {
      Cell& cell = memory.cells[strip][column];
      check_cell(x, cell, column, mode, end.engine, in_order, passed);
      if (mode == READ) add_read(cell, packed(end), x.site());
      else cell = {packed(end)};
    }
  return ++machine->effects, &memory.words[lane][first];
}

static unsigned columns_asked(const Step& x, int operand) {
  const uint32_t count = x.uniform(operand, "counts of columns");
  if (count < UNIT || count > TENSOR_COLUMNS || count & count - 1)
    simt_fault(x.site(), "operand",
               "tensor memory comes in powers of two from 32 to 512 columns, not %u", count);
  return count;
}

// The operands are where the address goes, and the columns. The options are the space and the
// offset.
INSTRUCTION(tensor_alloc) {
  NEEDS_LANES(ALL);
  TensorMemory& memory = memory_of(x.warp.block);
  x.act();
  const unsigned count = columns_asked(x, 1);
  if (memory.is_relinquished)
    simt_fault(x.site(), "operand", "the block has given up its right to allocate tensor memory");
  // From the top, so that no kernel of ours can count on address 0.
  for (unsigned i = 0; i < TENSOR_COLUMNS; i += count) {
    const uint32_t first = core->launch->is_strict ? TENSOR_COLUMNS - count - i : i;
    if (memory.taken & units_of(first, count)) continue;
    memory.taken |= units_of(first, count), memory.allocation = x.site();
    for (auto& lane : memory.words) std::fill_n(lane + first, count, ~0u);
    *(uint32_t*)reach(x, Space(x.option(0)), x[0][0] + x.option(1), 4, 4, WRITE) = first;
    return ++machine->effects, check_overwrites(), DONE;
  }
  return x.await([](const void*) -> std::string { return "free columns of tensor memory"; },
                 nullptr);
}

INSTRUCTION(tensor_dealloc) {
  NEEDS_LANES(ALL);
  TensorMemory& memory = memory_of(x.warp.block);
  x.act();
  const unsigned first = x.uniform(0, "addresses"), count = columns_asked(x, 1);
  if (first % UNIT || first > TENSOR_COLUMNS - count || units_of(first, count) & ~memory.taken)
    simt_fault(x.site(), "operand", "%u columns from %u of tensor memory are not allocated", count,
               first);
  PackedEvent passed = 0;
  for (auto& strip : memory.cells)
    for (unsigned column = first; column < first + count; ++column)
      check_cell(x, strip[column], column, WRITE, 0, 0, passed), strip[column] = {};
  return memory.taken &= ~units_of(first, count), ++machine->effects, DONE;
}

INSTRUCTION(tensor_relinquish) {
  NEEDS_LANES(ALL);
  return memory_of(x.warp.block).is_relinquished = true, DONE;
}

void check_tensor_memory_is_free(unsigned block) {
  if (const auto& memory = of_cluster<Tensors>().of[block]; memory && memory->taken)
    simt_fault(memory->allocation, "operand", "the block ends without freeing this tensor memory");
}

// The operands are the registers and the address. The options are the offset, the shape, the
// distance between the halves of 16x32bx2, whether two columns share a register, and whether it
// stores.
INSTRUCTION(tensor_move) {
  enum Shape { BY_32, BY_64, BY_128, BY_256, TWO_HALVES };
  NEEDS_LANES(ALL);
  x.act();
  const int count = x.count() - 1, shape = x.option(1), packing = 1 + x.option(3);
  const bool stores = x.option(4);
  const uint32_t address = x.uniform(count, "addresses") + x.option(0);
  const unsigned lanes = shape == BY_32 ? 32 : 16, quarter = x.warp.within % GROUP_WARPS * 32;
  if (address >> 16 < quarter || (address >> 16) + lanes > quarter + 32)
    simt_fault(x.site(), "out-of-bounds",
               "warp %u may reach only lanes %u to %u of tensor memory, not lane %u", x.warp.within,
               quarter, quarter + 31, address >> 16);
  const unsigned columns = count * packing * (shape == BY_32 || shape == TWO_HALVES ? 1 : 2);
  uint32_t* halves[2];
  for (int half = 0; half <= (shape == TWO_HALVES); ++half)
    halves[half] = reach_tensor(x, x.warp.block, address + half * x.option(2), lanes, columns,
                                stores ? WRITE : READ, stores ? STORES : LOADS);
  for (int r = 0; r < count; ++r)
    for (int l = 0; l < LANES; ++l) {
      int lane = l, column = r;
      switch (shape) {
        case BY_64: lane = l / 4 + l % 2 * 8, column = 2 * r + l / 2 % 2; break;
        case BY_128: lane = l / 4 + r % 2 * 8, column = r / 2 * 4 + l % 4; break;
        case BY_256: lane = l / 4 + r / 2 % 2 * 8, column = r / 4 * 8 + l % 4 * 2 + r % 2; break;
        case TWO_HALVES: lane = l % 16;
      }
      uint32_t* word =
          halves[shape == TWO_HALVES && l >= 16] + lane * TENSOR_COLUMNS + column * packing;
      Word& value = x[r][l];
      if (!stores) value = packing == 1 ? *word : uint16_t(word[0]) | word[1] << 16;
      else if (packing == 1) *word = value;
      else word[0] = uint16_t(value), word[1] = uint16_t(value >> 16);
    }
  return DONE;
}

INSTRUCTION(tensor_wait) {
  NEEDS_LANES(ALL);
  return x.act(), observe(close_step(x, Work(x.option(0)))), DONE;
}

}  // namespace ptx
