// The machine that runs PTX, a warp at a time. Python has turned each instruction into steps,
// whose operands are registers and whose options are numbers.
#pragma once
#include <map>
#include <string>

#include "../../native/numbers.h"
#include "../../native/state.h"

namespace ptx {

using namespace simt;

constexpr unsigned LANES = 32, GROUP_WARPS = 4;
constexpr uint32_t ALL = ~0u;

// A value is in the low bits. The others may hold anything, so whoever needs them extends it.
using Word = uint64_t;
struct alignas(64) Register {
  Word lanes[LANES];
};

struct Step;
// A step that is blocked is tried again. One that yields is done, and lets others run.
enum Outcome { DONE, BLOCKED, YIELDS };
using Handler = Outcome(Step&);

struct Instruction {
  Handler* run;
  enum Flow { NONE, JUMP, CHOOSE, EXIT } flow;
  int line, count;
  bool is_guarded;
  // The guard's register, and all ones if it is negated.
  int64_t guard;
  uint32_t flip;
  // A negative operand is the complement of a constant's number.
  const int64_t *operands, *options;
};

struct Kernel {
  std::vector<int64_t> words;
  std::vector<Instruction> code;
  std::vector<Register> constants;
  struct Special {
    int64_t slot;
    std::string name;
  };
  std::vector<Special> specials;
  // The dynamic array has no end.
  std::vector<SharedArray> arrays;
  std::vector<int64_t> data;
  // The first `lasting` registers live longer than a basic block.
  int64_t registers, lasting, local_bytes, parameter_bytes, registers_at_start;
};

// Writes what threads wait for, as in "wait for TEXT".
using Explanation = std::string(const void* subject);

// Lanes of a warp that are at one place.
struct Group {
  unsigned pc;
  uint32_t lanes;
  bool is_parked;
  enum Waits { NOTHING, LANES, WARPS, SIGNAL } waits_for;
  int line;
  Explanation* explain;
  const void* subject;
};

struct Warp {
  unsigned number, block, within;
  uint32_t live;
  Register* registers;
  char* local;
  std::vector<Group> groups;
};

struct Machine {
  const Kernel* kernel;
  Warp warps[MAX_WARPS];
  unsigned live_warps[MAX_BLOCKS];
  // Counts what could end another's wait, and the reads that look for another block's signal.
  uint64_t effects, polls;
  // One for each kind of `of_cluster`.
  struct Part {
    virtual ~Part() = default;
  };
  std::vector<Part*> parts;
  std::vector<Register> registers;
  std::vector<char> local;
};
extern PER_THREAD Machine* machine;

// The cluster's one `State`, which starts as `State{}`.
unsigned new_part_number();
template <class State> State& of_cluster() {
  struct Held : Machine::Part {
    State state{};
  };
  static const unsigned number = new_part_number();
  std::vector<Machine::Part*>& parts = machine->parts;
  if (parts.size() <= number) parts.resize(number + 1);
  return static_cast<Held*>(parts[number] = parts[number] ?: new Held())->state;
}

// A pipeline may load fragments from a stage that it never filled, and drop them. Such memory gets
// this pattern, and the fault waits for a product that takes it.
struct Unfilled {
  static constexpr uint32_t PATTERN = 0xFFA5FFA5;
  bool was_read;
  simt_site site;
};

inline uint32_t lanes_where(const Word* predicate) {
  Word lanes = 0;
  for (Word l = 0; l < LANES; ++l) lanes |= (predicate[l] & 1) << l;
  return lanes;
}
#define FOR_LANES(lane, lanes)                                                     \
  for (uint32_t rest_ = lanes, lane; rest_ && (lane = __builtin_ctz(rest_), true); \
       rest_ &= rest_ - 1)

// An instruction, as some lanes of a warp run it.
struct Step {
  Warp& warp;
  Group& group;
  const Register* constants;
  const Instruction* instruction;
  uint32_t lanes;
  // Whether the warp's other groups have moved.
  bool has_moved_others;

  Word* at(int64_t slot) const {
    return (Word*)(slot < 0 ? constants + ~slot : warp.registers + slot);
  }
  Word* operator[](int operand) const { return at(instruction->operands[operand]); }
  int64_t option(int number) const { return instruction->options[number]; }
  int count() const { return instruction->count; }
  simt_site site() const { return {(const void*)uintptr_t(instruction->line), nullptr}; }
  unsigned first() const { return __builtin_ctz(lanes); }
  unsigned thread(unsigned lane) const { return warp.within * LANES + lane; }
  void act() const { act_as(warp.number, lanes); }

  void put(int operand, const Word* __restrict values) const {
    Word* __restrict to = (*this)[operand];
    if (lanes == ALL) return void(memcpy(to, values, sizeof(Register)));
    const Word mask = lanes;
    for (Word l = 0; l < LANES; ++l) to[l] = mask >> l & 1 ? values[l] : to[l];
  }
  void fill(int operand, Word value) const {
    Word values[LANES];
    std::fill_n(values, LANES, value), put(operand, values);
  }
  // An operand that every lane must give alike.
  template <class T = uint32_t> T uniform(int operand, const char* what) const {
    const Word* values = (*this)[operand];
    FOR_LANES(l, lanes)
      if (T(values[l]) != T(values[first()]))
        act(), simt_fault(site(), "operand", "the lanes of a warp give different %s", what);
    return values[first()];
  }

  Outcome await(Explanation* explain, const void* subject, Outcome how = BLOCKED) const {
    group.waits_for = Group::SIGNAL, group.line = instruction->line;
    return group.explain = explain, group.subject = subject, how;
  }
  Outcome await(Group::Waits whom) const {
    return group.waits_for = whom, group.line = instruction->line, BLOCKED;
  }
  // Whether the needed lanes are here, or wait at a step of this kind elsewhere. If so they all
  // move on, `lanes` has them, and `steps` says where each was.
  bool gather(uint32_t needed, const Instruction** steps = nullptr);
  // Whether the other warps of the warp group wait here. If so they all move on.
  bool gather_warp_group();
};

struct Known {
  Known(const char* name, Handler* run);
};
#define INSTRUCTION(name)                             \
  static Handler run_##name;                          \
  static const Known known_##name(#name, run_##name); \
  static Outcome run_##name(Step& x)
// For `.aligned`: every lane that is needed must be at this very step.
#define NEEDS_LANES(needed) \
  if (x.lanes != (needed)) return x.await(Group::LANES)

// ---- Addresses ----

// As `spaces.py` numbers them. A generic address has its space in its top byte.
enum Space { GLOBAL, SHARED, LOCAL, PARAMETER, CONSTANT, CLUSTER, GENERIC };
constexpr int SPACE_SHIFT = 56, RANK_SHIFT = 24;

// Turns a generic address into one of its own space.
inline Space resolved(Space space, Word& address) {
  if (space != GENERIC) return space;
  const Word tag = address >> SPACE_SHIFT;
  if (tag < SHARED || tag > PARAMETER) return GLOBAL;
  return address -= tag << SPACE_SHIFT, tag == SHARED ? CLUSTER : Space(tag);
}
// Where a shared address is in the cluster's memory.
uint32_t shared_at(const Step& x, Space space, Word address);
inline uint32_t in_block(uint32_t at, unsigned block) {
  return block * BLOCK_WINDOW + at % BLOCK_WINDOW;
}
// Checks an access of the acting lane, and returns its bytes.
char* reach(const Step& x, Space space, Word address, size_t bytes, size_t alignment, Mode mode,
            const void* value = nullptr);

// As `movement.py` numbers them. For an integer, `type` says only whether it has a sign.
struct Update {
  enum Operation { ADD, MIN, MAX, AND, OR, XOR, INC, DEC, EXCH, CAS } operation;
  Type type;
  int bytes;

  // Returns the old value.
  Word apply(char* place, Word value, Word expected, bool is_global) const;
};
// Held by every atomic update of global memory.
extern std::mutex updating;

// Each 128 bytes of shared memory hold eight chunks. A swizzle of 1, 2 or 3 (a span of 32, 64 or
// 128 bytes) XORs a chunk's number with as many low bits of the number of its 128 bytes. The
// swizzle WIDE_ATOMS does that to pairs of chunks, with 2 bits.
constexpr unsigned WIDE_ATOMS = 4;
inline uint32_t swizzled(uint32_t address, unsigned swizzle) {
  if (swizzle == WIDE_ATOMS) return address ^ (address >> 7 & 3) << 5;
  return address ^ (address >> 7 & (1 << swizzle) - 1) << 4;
}

// ---- Between the parts of the machine ----

const Kernel& open_kernel(const std::string& path);
void note_exit(Warp& warp, simt_site site);
void check_tensor_memory_is_free(unsigned block);
[[noreturn]] void unsupported(const Step& x, const char* what);
// The acting lanes have read or written a flag, with this memory order.
enum Order { RELAXED, ACQUIRES, RELEASES };
void synchronise(const Step& x, Mode mode, int order);

// A copy that signals the barrier asks when it will be known to be over, and then counts its bytes.
Event mbarrier_copy_event(const Step& x, uint32_t barrier, bool needs_fence = true);
void mbarrier_complete_bytes(const Step& x, uint32_t barrier, uint32_t bytes);
// `brings` is an engine's step that the arrival waits for.
unsigned mbarrier_arrive(const Step& x, uint32_t barrier, uint32_t count, int64_t bytes,
                         Event brings = {});

Summation summation_at(const Step& x, int first_option);
void count_product(const char* family, const Product& product, const Scales* scales = nullptr);

}  // namespace ptx
