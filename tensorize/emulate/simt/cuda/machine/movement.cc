// Loads, stores, atomics and cp.async. An address is a register, and an offset among the options.
#include "machine.h"

namespace ptx {

std::mutex updating;

uint32_t shared_at(const Step& x, Space space, Word address) {
  space = resolved(space, address);
  const uint32_t block = uint32_t(address) >> RANK_SHIFT, offset = address % (1 << RANK_SHIFT);
  const bool is_block = space == SHARED ? !block || block == x.warp.block : block < core->blocks;
  if ((space != SHARED && space != CLUSTER) || !is_block || offset >= BLOCK_WINDOW)
    simt_fault(x.site(), "out-of-bounds", "%#llx is not an address in shared memory",
               (unsigned long long)(space == GLOBAL ? address : uint32_t(address)));
  return in_block(offset, space == SHARED ? x.warp.block : block);
}

static void check_remote(const Step& x, unsigned block) {
  if (!machine->live_warps[block])
    simt_fault(x.site(), "race", "this reaches the shared memory of a block that has ended");
  if (!core->epoch && !is_known(START | block * core->block_warps << 7 | WHOLE_WARP))
    simt_fault(
        x.site(), "race",
        "no cluster barrier precedes this, so the block that it reaches may not have started");
  core->has_remote = true, core->barrier_time = START;
}

char* reach(const Step& x, Space space, Word address, size_t bytes, size_t alignment, Mode mode,
            const void* value) {
  check_alignment(address, alignment, mode, x.site());
  space = resolved(space, address);
  if (space == GLOBAL || space == CONSTANT)
    return access_global((char*)address, bytes, mode, x.site(), value), (char*)address;
  if (space == SHARED || space == CLUSTER) {
    const uint32_t at = shared_at(x, space, address);
    if (at / BLOCK_WINDOW != x.warp.block) check_remote(x, at / BLOCK_WINDOW);
    return access_shared(at, bytes, mode, x.site()), core->shared + at;
  }
  const Kernel& kernel = *machine->kernel;
  const size_t size = space == LOCAL ? kernel.local_bytes : kernel.parameter_bytes;
  if (uint32_t(address) + bytes > size)
    simt_fault(x.site(), "out-of-bounds", "%s of %zu bytes at offset %d of %s, which has %zu",
               verb_of(mode), bytes, int(address),
               space == LOCAL ? "the thread's local memory" : "the parameters' memory", size);
  if (space == LOCAL) return x.warp.local + __builtin_ctz(core->lanes) * size + uint32_t(address);
  if (writes(mode)) simt_fault(x.site(), "read-only", "%s of a kernel's parameter", verb_of(mode));
  return (char*)core->launch->parameters + uint32_t(address);
}

// One access of each lane, and what they cost together.
struct Accesses {
  Accesses(const Step& x, int operand, Space space, int64_t offset, unsigned bytes, Mode mode)
      : x(x), addresses(x[operand]), space(space), offset(offset), bytes(bytes), mode(mode) {
    x.act();
  }

  char* of(unsigned lane, const void* value = nullptr) {
    act_as_lane(lane);
    Word address = addresses[lane] + offset;
    char* place = reach(x, space, address, bytes, bytes, mode, value);
    const Space own = resolved(space, address);
    if (own == GLOBAL) ranges[global++] = {address, address + bytes};
    else if (own == SHARED || own == CLUSTER)
      offsets[lane] = place - core->shared, shared |= 1u << lane;
    return place;
  }

  void finish(const char* counter) {
    if (!core->overwrites.empty()) check_overwrites();
    count_request(ranges, global);
    if (counter) count_conflicts(counter, offsets, shared, std::min(bytes, 16u));
  }

  const Step& x;
  const Word* const addresses;
  const Space space;
  const int64_t offset;
  const unsigned bytes;
  const Mode mode;
  unsigned global = 0;
  uint32_t shared = 0, offsets[LANES];
  Range ranges[LANES];
};

// Flags share one clock, so reading any flag tells all that was released through the others.
struct Flags {
  Clock released;
  bool has_release, has_fenced[MAX_WARPS];
  Word last_read;
};

void synchronise(const Step& x, Mode mode, int order) {
  Flags& flags = of_cluster<Flags>();
  std::atomic_thread_fence(std::memory_order_seq_cst), x.act();
  core->has_acquired |= order & ACQUIRES;
  if (reads(mode) && flags.has_release) acquire(flags.released);
  if (writes(mode) && (order & RELEASES || flags.has_fenced[x.warp.number]))
    release(flags.released), flags.has_release = true;
}

// A block that reads one value again and again is waiting for another block.
static void note_poll(Word address, Word value) {
  Word& last = of_cluster<Flags>().last_read;
  machine->polls += last == address + (value << 20), last = address + (value << 20);
}

// The option says whether it reaches other blocks.
INSTRUCTION(fence) {
  core->has_acquired |= x.option(0), of_cluster<Flags>().has_fenced[x.warp.number] = true;
  return std::atomic_thread_fence(std::memory_order_seq_cst), DONE;
}

INSTRUCTION(proxy_fence) { return x.act(), fence_engines(), DONE; }

// The options are the space, the offset, an element's bytes, and the order plus 1 if it is strong.
template <class Element> static Outcome load(Step& x) {
  const int count = x.count() - 1, order = x.option(3) - 1;
  Accesses accesses(x, count, Space(x.option(0)), x.option(1), count * sizeof(Element),
                    order < 0 ? READ : STRONG_READ);
  Word values[8][LANES];
  if (accesses.space == PARAMETER && x.instruction->operands[count] < 0) {
    const Element* from = (const Element*)accesses.of(x.first());
    for (int i = 0; i < count; ++i) x.fill(i, from[i]);
    return DONE;
  }
  FOR_LANES(l, x.lanes) {
    const Element* from = (const Element*)accesses.of(l);
    for (int i = 0; i < count; ++i) values[i][l] = from[i];
  }
  accesses.finish("conflicts:load");
  if (order >= 0) synchronise(x, STRONG_READ, order);
  if (order >= 0 && accesses.global) note_poll(accesses.ranges[0].begin, values[0][x.first()]);
  for (int i = 0; i < count; ++i) x.put(i, values[i]);
  return DONE;
}

template <class Element> static Outcome store(Step& x) {
  const int count = x.count() - 1, order = x.option(3) - 1;
  Accesses accesses(x, count, Space(x.option(0)), x.option(1), count * sizeof(Element),
                    order < 0 ? WRITE : STRONG_WRITE);
  if (order >= 0) std::atomic_thread_fence(std::memory_order_seq_cst);
  FOR_LANES(l, x.lanes) {
    Element values[8];
    for (int i = 0; i < count; ++i) values[i] = x[i][l];
    Element* to = (Element*)accesses.of(l, values);
    for (int i = 0; i < count; ++i) machine->effects += to[i] != values[i], to[i] = values[i];
  }
  accesses.finish("conflicts:store");
  if (order >= 0) synchronise(x, STRONG_WRITE, order);
  return DONE;
}

#define BY_SIZE(name)                    \
  INSTRUCTION(name) {                    \
    switch (x.option(2)) {               \
      case 1: return name<uint8_t>(x);   \
      case 2: return name<uint16_t>(x);  \
      case 4: return name<uint32_t>(x);  \
      default: return name<uint64_t>(x); \
    }                                    \
  }
BY_SIZE(load)
BY_SIZE(store)

static Word updated_float(const Update& update, Word old, Word value, bool is_global) {
  auto flushed = [&](double x) {
    return is_global && update.type == F32 && std::fabs(x) < 0x1p-126 ? x * 0 : x;
  };
  const double a = flushed(value_of(update.type, old)), b = flushed(value_of(update.type, value));
  const double result = update.operation == Update::MIN   ? std::fmin(a, b)
                        : update.operation == Update::MAX ? std::fmax(a, b)
                        : update.type == F64              ? a + b
                                                          : sum_to_odd(a, b);
  return bits_of_sum(update.type, flushed(result));
}

Word Update::apply(char* place, Word value, Word expected, bool is_global) const {
  const int spare = 64 - 8 * bytes;
  Word old = 0, result;
  memcpy(&old, place, bytes), value = value << spare >> spare;
  const bool is_less = type == S32 ? int64_t(value << spare) < int64_t(old << spare) : value < old;
  switch (operation) {
    case ADD: result = old + value; break;
    case MIN: result = is_less ? value : old; break;
    case MAX: result = is_less ? old : value; break;
    case AND: result = old & value; break;
    case OR: result = old | value; break;
    case XOR: result = old ^ value; break;
    case INC: result = old >= value ? 0 : old + 1; break;
    case DEC: result = !old || old > value ? value : old - 1; break;
    case EXCH: result = value; break;
    case CAS: result = (old ^ expected) << spare ? old : value; break;
  }
  if (type < S32 && operation <= MAX) result = updated_float(*this, old, value, is_global);
  machine->effects += bool((result ^ old) << spare);
  return memcpy(place, &result, bytes), old;
}

// The operands are the results, the values, what is expected, and the address. The options are
// those of a load, then the operation and the type.
INSTRUCTION(atomic) {
  const int count = x.count() / 2 - 1, bytes = x.option(2);
  const Update update{Update::Operation(x.option(4)), Type(x.option(5)), bytes};
  Accesses accesses(x, 2 * count + 1, Space(x.option(0)), x.option(1), count * bytes, ATOMIC);
  char* places[LANES];
  FOR_LANES(l, x.lanes) places[l] = accesses.of(l);
  Word old[8][LANES];
  const uint64_t effects = machine->effects;
  if (accesses.global) updating.lock();
  FOR_LANES(l, x.lanes)
    for (int i = 0; i < count; ++i)
      old[i][l] =
          update.apply(places[l] + i * bytes, x[count + i][l], x[2 * count][l], accesses.global);
  if (accesses.global) updating.unlock();
  accesses.finish(nullptr), synchronise(x, ATOMIC, x.option(3) - 1);
  if (accesses.global && effects == machine->effects)
    note_poll(accesses.ranges[0].begin, old[0][x.first()]);
  for (int i = 0; i < count; ++i) x.put(i, old[i]);
  return DONE;
}

// ---- cp.async. The bytes move at once: any look at them before the wait is a fault ----

struct Copies {
  struct Copy {
    uint32_t at, bytes, lane, group;
  };
  std::vector<Copy> pending;
  uint32_t groups[LANES];
};
static Copies& copies_of(const Step& x) {
  return of_cluster<std::map<unsigned, Copies>>()[x.warp.number];
}

// The operands are the target, the source and how much of it to read. The options are the two
// offsets and the size.
INSTRUCTION(copy) {
  Copies& copies = copies_of(x);
  const uint32_t bytes = x.option(2);
  Accesses targets(x, 0, SHARED, x.option(0), bytes, WRITE);
  FOR_LANES(l, x.lanes) {
    act_as_lane(l);
    const uint32_t given = x[2][l];
    const Word source = x[1][l] + x.option(1);
    if (given > bytes)
      simt_fault(x.site(), "operand", "an asynchronous copy reads more than it writes");
    char value[16] = {};
    if (given) {
      memcpy(value, reach(x, GLOBAL, source, given, bytes, READ), given);
      targets.ranges[targets.global++] = {source, source + given};
    }
    // Several threads may bring the same bytes.
    const uint32_t at = shared_at(x, SHARED, x[0][l] + x.option(0));
    if (core->writer[at] == IN_FLIGHT && is_in_array(at, bytes) && !core->launch->is_strict &&
        !memcmp(core->shared + at, value, bytes))
      continue;
    memcpy(targets.of(l), value, bytes);
    std::fill_n(core->writer + at, bytes, IN_FLIGHT);
    copies.pending.push_back({at, bytes, l, copies.groups[l]});
  }
  return ++machine->effects, targets.finish("conflicts:copy"), DONE;
}

INSTRUCTION(commit_copies) {
  Copies& copies = copies_of(x);
  FOR_LANES(l, x.lanes) ++copies.groups[l];
  return DONE;
}

template <class Take> static void take_copies(const Step& x, uint32_t lanes, Take take) {
  auto& pending = copies_of(x).pending;
  auto is_taken = [&](const Copies::Copy& copy) { return lanes >> copy.lane & 1 && take(copy); };
  pending.erase(std::remove_if(pending.begin(), pending.end(), is_taken), pending.end());
}

INSTRUCTION(await_copies) {
  const uint32_t* groups = copies_of(x).groups;
  const Stamp now = core->now | x.warp.number << 7;
  take_copies(x, x.lanes, [&](const Copies::Copy& copy) {
    if (copy.group + x.option(0) >= groups[copy.lane]) return false;
    return std::fill_n(core->writer + copy.at, copy.bytes, now | copy.lane), true;
  });
  return DONE;
}

// cp.async.mbarrier.arrive. The options are the space, the offset, and 1 if the arrival counts.
INSTRUCTION(signal_copies) {
  FOR_LANES(l, x.lanes) {
    act_as(x.warp.number, 1u << l);
    const uint32_t barrier = shared_at(x, Space(x.option(0)), x[0][l] + x.option(1));
    const Event end = mbarrier_copy_event(x, barrier, false);
    take_copies(x, 1u << l, [&](const Copies::Copy& copy) {
      return defer_write(copy.at, copy.bytes, end, x.site()), true;
    });
    if (x.option(2)) mbarrier_arrive(x, barrier, 1, 0);
  }
  return DONE;
}

// st.async and red.async. The operands are the values, the address and the barrier. The options are
// the two offsets, an element's bytes, the space, the operation and the type.
INSTRUCTION(signalled_store) {
  const int count = x.count() - 2, bytes = x.option(2);
  const Space space = Space(x.option(3));
  const Update update{Update::Operation(x.option(4)), Type(x.option(5)), bytes};
  FOR_LANES(l, x.lanes) {
    act_as(x.warp.number, 1u << l);
    const uint32_t at = shared_at(x, space, x[count][l] + x.option(0));
    const uint32_t barrier = shared_at(x, space, x[count + 1][l] + x.option(1));
    const Event end = mbarrier_copy_event(x, barrier, false);
    const bool stores = update.operation == Update::EXCH;
    if (stores || !is_in_array(at, bytes) || core->cells[at / CHUNK].write != packed(end))
      reach(x, space, x[count][l] + x.option(0), count * bytes, count * bytes,
            stores ? WRITE : ATOMIC);
    check_alignment(at, bytes, WRITE, x.site());
    for (int i = 0; i < count; ++i) update.apply(core->shared + at + i * bytes, x[i][l], 0, false);
    check_overwrites(), defer_write(at, count * bytes, end, x.site());
    mbarrier_complete_bytes(x, barrier, count * bytes);
  }
  return DONE;
}

// ---- ldmatrix and stmatrix ----

static void fill_if_unwritten(uint32_t at, simt_site site) {
  if (!is_in_array(at, 16) || std::count(core->writer + at, core->writer + at + 16, UNWRITTEN) < 16)
    return;
  std::fill_n((uint32_t*)(core->shared + at), 4, Unfilled::PATTERN);
  std::fill_n(core->writer + at, 16, 0);
  of_cluster<Unfilled>() = {true, site};
}

// The operands are the registers and the address. The options are the space, the offset, whether it
// transposes, and an element's bytes. Each lane gives the address of a row of 16 bytes.
static void reach_rows(const Step& x, int count, Mode mode, char** rows) {
  x.act();
  const Word* addresses = x[x.count() - 1];
  for (int first = 0; first < count; first += 8) {
    uint32_t offsets[8];
    for (int r = 0; r < 8; ++r) {
      offsets[r] = shared_at(x, Space(x.option(0)), addresses[first + r] + x.option(1));
      check_alignment(offsets[r], 16, mode, x.site());
      if (mode == READ && !core->launch->is_strict) fill_if_unwritten(offsets[r], x.site());
      access_shared(offsets[r], 16, mode, x.site());
      rows[first + r] = core->shared + offsets[r];
    }
    if (unsigned extra = extra_passes(offsets, 8, 16))
      simt_count(mode == READ ? "conflicts:matrix load" : "conflicts:matrix store", extra);
  }
}

// With g = lane / 4 and t = lane % 4, a register is word t of row g, or that of the transpose.
INSTRUCTION(load_matrices) {
  NEEDS_LANES(ALL);
  char* rows[LANES];
  reach_rows(x, 8 * (x.count() - 1), READ, rows);
  for (int i = 0; i < x.count() - 1; ++i) {
    Word* to = x[i];
    char* const* own = rows + 8 * i;
    if (!x.option(2))
      for (unsigned l = 0; l < LANES; ++l) to[l] = ((const uint32_t*)own[l / 4])[l % 4];
    else if (x.option(3) == 2)
      for (unsigned l = 0; l < LANES; ++l)
        to[l] = ((const uint16_t*)own[l % 4 * 2])[l / 4] |
                uint32_t(((const uint16_t*)own[l % 4 * 2 + 1])[l / 4]) << 16;
    else  // two registers for each matrix of 16 by 16 bytes
      for (unsigned l = 0; l < LANES; ++l)
        for (int byte = 3; byte >= 0; --byte)
          to[l] = to[l] << 8 | uint8_t(rows[i / 2 * 16 + l % 4 * 4 + byte][i % 2 * 8 + l / 4]);
  }
  return DONE;
}

INSTRUCTION(store_matrices) {
  NEEDS_LANES(ALL);
  char* rows[LANES];
  reach_rows(x, 8 * (x.count() - 1), WRITE, rows);
  for (int i = 0; i < x.count() - 1; ++i)
    for (unsigned l = 0; l < LANES; ++l) {
      const Word value = x[i][l];
      char* const* own = rows + 8 * i;
      if (!x.option(2)) ((uint32_t*)own[l / 4])[l % 4] = value;
      else if (x.option(3) == 2)
        for (int half = 0; half < 2; ++half)
          ((uint16_t*)own[l % 4 * 2 + half])[l / 4] = value >> 16 * half;
      else
        for (int byte = 0; byte < 4; ++byte)
          own[l % 4 * 2 + byte % 2][byte / 2 * 8 + l / 4] = value >> 8 * byte;
    }
  return ++machine->effects, check_overwrites(), DONE;
}

}  // namespace ptx
