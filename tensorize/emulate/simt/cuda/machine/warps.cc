// Runs a cluster's warps in turn, each until it must wait.
//
// Lanes that have parted are groups, and the one that is earliest in the code runs first. The code
// is in an order that makes them meet again.
#include <sched.h>

#include <chrono>

#include "machine.h"

namespace ptx {

// How many loops a warp makes in one turn.
constexpr unsigned TURN = 1024;
// How many rounds every thread may wait in vain. A loop around a wait may count its tries.
constexpr unsigned VAIN_ROUNDS = 1000;

PER_THREAD Machine* machine;

unsigned new_part_number() {
  static std::atomic<unsigned> count;
  return count++;
}

void unsupported(const Step& x, const char* what) {
  x.act(), simt_fault(x.site(), "unsupported", "the emulator does not know %s", what);
}

static void add_group(Warp& warp, Group group) {
  if (!group.lanes) return;
  for (Group& other : warp.groups)
    if (other.pc == group.pc) return group.lanes |= other.lanes, void(other = group);
  warp.groups.push_back(group);
}

static void move_on(Warp& warp, size_t number) {
  const Group moved{warp.groups[number].pc + 1, warp.groups[number].lanes};
  warp.groups.erase(warp.groups.begin() + number), add_group(warp, moved);
}

bool Step::gather(uint32_t needed, const Instruction** steps) {
  const Instruction* code = machine->kernel->code.data();
  auto is_alike = [&](const Group& other) {
    return other.waits_for == Group::LANES && code[other.pc].run == instruction->run &&
           other.lanes & needed;
  };
  if (steps) std::fill_n(steps, LANES, instruction);
  needed &= warp.live;
  uint32_t present = lanes;
  for (const Group& other : warp.groups) present |= is_alike(other) ? other.lanes : 0;
  if (needed & ~present) return false;
  while (lanes != present) {
    const auto other = std::find_if(warp.groups.begin(), warp.groups.end(), is_alike);
    if (steps)
      FOR_LANES(l, other->lanes) steps[l] = code + other->pc;
    lanes |= other->lanes, has_moved_others = true, move_on(warp, other - warp.groups.begin());
  }
  return true;
}

bool Step::gather_warp_group() {
  Warp* const first = &warp - warp.within % GROUP_WARPS;
  if (lanes != ALL || first->within + GROUP_WARPS > core->block_warps) return false;
  for (Warp* other = first; other < first + GROUP_WARPS; ++other) {
    const std::vector<Group>& groups = other->groups;
    if (other != &warp && (groups.size() != 1 || groups[0].waits_for != Group::WARPS ||
                           groups[0].pc != group.pc || groups[0].lanes != ALL))
      return false;
  }
  for (Warp* other = first; other < first + GROUP_WARPS; ++other)
    if (other != &warp) move_on(*other, 0);
  return ++machine->effects, act_as(first->number, ALL, GROUP_WARPS), true;
}

// Returns when the group has ended, split, met another or had to wait.
static void run_group(Warp& warp, Group group, unsigned& loops_left) {
  const Instruction* const code = machine->kernel->code.data();
  unsigned next_other = ~0u;
  for (const Group& other : warp.groups)
    if (other.pc > group.pc) next_other = std::min(next_other, other.pc);
  Step x{warp, group, machine->kernel->constants.data()};
  for (; group.pc != next_other; ++group.pc) {
    const Instruction& instruction = *(x.instruction = code + group.pc);
    const uint32_t guarded =
        instruction.is_guarded
            ? group.lanes & (lanes_where(x.at(instruction.guard)) ^ instruction.flip)
            : group.lanes;
    if (!(x.lanes = guarded)) continue;
    if (!instruction.flow) {
      const Outcome outcome = instruction.run(x);
      if (outcome == DONE && !x.has_moved_others) continue;
      if (outcome == BLOCKED)
        add_group(warp, {group.pc + 1, group.lanes & ~guarded}), group.lanes = guarded;
      else ++group.pc;
      group.is_parked = outcome != DONE;
      break;
    }
    const unsigned from = group.pc;
    if (instruction.flow == Instruction::JUMP && guarded == group.lanes && warp.groups.empty() &&
        (x.option(0) > from || loops_left > 1)) {
      loops_left -= x.option(0) <= from, group.pc = x.option(0) - 1;
      continue;
    }
    add_group(warp, {from + 1, group.lanes & ~guarded});
    if (instruction.flow == Instruction::EXIT) {
      warp.live &= ~guarded, ++machine->effects;
      return warp.live ? void() : note_exit(warp, x.site());
    }
    for (uint32_t left = guarded, same; left; left &= ~same) {
      uint32_t choice = 0;
      if (same = left; instruction.flow == Instruction::CHOOSE) {
        choice = x[0][__builtin_ctz(left)];
        if (choice >= x.option(0))
          x.act(), simt_fault(x.site(), "operand", "a branch has no target %u", choice);
        FOR_LANES(l, left) same &= ~(uint32_t(uint32_t(x[0][l]) != choice) << l);
        ++choice;
      }
      add_group(warp, {unsigned(x.option(choice)), same});
      if (x.option(choice) <= from && loops_left) --loops_left;
    }
    return;
  }
  add_group(warp, group);
}

// Returns whether it could have gone on. With `is_fair`, a group in a long loop lets others pass.
static bool run_warp(Warp& warp, bool is_fair) {
  for (Group& group : warp.groups) group.is_parked = false;
  bool is_busy = false;
  for (unsigned loops_left = TURN;;) {
    Group* earliest = nullptr;
    for (Group& group : warp.groups)
      if (!group.is_parked && (!earliest || group.pc < earliest->pc)) earliest = &group;
    if (!earliest) return is_busy;
    if (!loops_left) {
      if (!is_fair) return true;
      earliest->is_parked = is_busy = true, loops_left = TURN;
      continue;
    }
    const Group taken{earliest->pc, earliest->lanes};
    warp.groups.erase(warp.groups.begin() + (earliest - warp.groups.data()));
    run_group(warp, taken, loops_left);
  }
}

// ---- When nothing happens ----

static const Group* group_of(unsigned warp, unsigned lane) {
  for (const Group& group : machine->warps[warp].groups)
    if (group.lanes >> lane & 1) return &group;
  return nullptr;
}

static std::string awaited_by(unsigned block, unsigned thread) {
  const Group* group = group_of(block * core->block_warps + thread / LANES, thread % LANES);
  if (!group) return "";
  if (group->waits_for == Group::SIGNAL) return group->explain(group->subject);
  return group->waits_for == Group::WARPS ? "the rest of their warp group"
                                          : "the rest of their warp";
}

static const char* states_of_threads(unsigned block) {
  const unsigned* size = core->launch->block;
  // Kept, since a fault does not return to free it.
  std::string& states = of_cluster<std::string>();
  for (unsigned first = 0, last, end = size[0] * size[1] * size[2]; first < end; first = last + 1) {
    const std::string awaited = awaited_by(block, first);
    for (last = first; last + 1 < end && awaited_by(block, last + 1) == awaited;) ++last;
    const bool one = first == last;
    states +=
        (first ? "; " : "") + std::string(one ? "thread " : "threads ") + std::to_string(first);
    states += one ? "" : "-" + std::to_string(last);
    if (awaited.empty()) states += one ? " has exited" : " have exited";
    else states += (one ? " waits for " : " wait for ") + awaited;
  }
  return states.c_str();
}

static bool awaits_signal(const Warp* first, unsigned count) {
  for (const Warp* warp = first; warp < first + count; ++warp)
    for (const Group& group : warp->groups)
      if (group.waits_for == Group::SIGNAL) return true;
  return false;
}

// Threads that have split are the cause of whatever else waits.
[[noreturn]] static void report_stall() {
  for (bool has_split : {true, false})
    for (Warp* warp = machine->warps; warp < machine->warps + core->warps; ++warp)
      for (const Group& group : warp->groups) {
        const unsigned first = warp->within / GROUP_WARPS * GROUP_WARPS;
        const unsigned others = std::min(GROUP_WARPS, core->block_warps - first);
        const bool is_split = group.waits_for == Group::LANES
                                  ? !awaits_signal(warp, 1)
                                  : group.waits_for == Group::WARPS &&
                                        !awaits_signal(warp - warp->within + first, others);
        if (has_split ? !is_split : group.waits_for != Group::SIGNAL) continue;
        act_as(warp->number, group.lanes);
        simt_fault(
            {(const void*)uintptr_t(group.line)}, has_split ? "divergence" : "deadlock",
            has_split ? "an instruction is not reached by all its threads: %s" : "deadlock: %s",
            states_of_threads(warp->block));
      }
  simt_fault({}, "deadlock", "deadlock");
}

[[noreturn]] static void report_endless(const Warp& warp, const char* why) {
  const Group& group =
      *std::min_element(warp.groups.begin(), warp.groups.end(), [](const Group& a, const Group& b) {
        return std::pair(a.waits_for, a.pc) < std::pair(b.waits_for, b.pc);
      });
  act_as(warp.number, group.lanes);
  simt_fault({(const void*)uintptr_t(machine->kernel->code[group.pc].line)}, "endless", "%s", why);
}

static uint64_t hash_of_state() {
  uint64_t hash = 0;
  auto add = [&](uint64_t word) { hash = (hash ^ word) * 0x9e3779b97f4a7c15, hash ^= hash >> 29; };
  for (Warp* warp = machine->warps; warp < machine->warps + core->warps; ++warp) {
    for (const Group& group : warp->groups) hash += (group.pc + 1ull) * group.lanes;
    for (int64_t i = 0; i < machine->kernel->lasting; ++i)
      for (Word word : warp->registers[i].lanes) add(word);
  }
  return hash;
}

static void run_cluster() {
  Launch& launch = *core->launch;
  Machine& m = *machine;
  const auto start = std::chrono::steady_clock::now();
  uint64_t idle = 0, vain = 0, hash = 0;
  while (!launch.stopped) {
    const uint64_t effects = m.effects, polls = m.polls;
    const Warp *busy = nullptr, *live = nullptr;
    for (Warp* warp = m.warps; warp < m.warps + core->warps; ++warp) {
      if (run_warp(*warp, idle || m.polls)) busy = warp;
      if (warp->live) live = warp;
    }
    if (!live) return check_engines_are_idle();
    idle = m.effects == effects ? idle + 1 : 0, vain = idle && !busy ? vain + 1 : 0;
    if (vain > VAIN_ROUNDS && m.polls == polls) report_stall();
    // The blocks that it waits for may not have started.
    if (m.polls / TURN != polls / TURN) add_core(launch), sched_yield();
    const bool may_be_told =
        m.polls != polls && (launch.running > 1 || launch.next_block < launch.block_limit);
    // Two rounds in a row are compared, ever more rarely.
    if (may_be_told) hash = 0;
    else if (busy && idle > 3 && !(idle & idle - 1)) hash = hash_of_state();
    else if (busy && idle > 4 && !(idle - 1 & idle - 2) && hash == hash_of_state())
      report_endless(*busy, "it never ends: this loop changes nothing");
    if (launch.patience_ms &&
        std::chrono::steady_clock::now() - start > std::chrono::milliseconds(launch.patience_ms))
      report_endless(*(busy ?: live), "it may never end: one block has run past the timeout");
  }
}

// ---- Starting ----

static Word special(const std::string& name, const Warp& warp, unsigned lane) {
  const Launch& launch = *core->launch;
  if (name.size() > 2 && name.end()[-2] == '.') {
    const int axis = name.back() - 'x';
    auto along = [=](simt_index index) { return (&index.x)[axis]; };
    auto is = [&](const char* text) { return !name.compare(0, name.size() - 2, text); };
    if (is("%tid")) return along(unflatten(warp.within * LANES + lane, launch.block));
    const unsigned block = along(block_index(core->cluster, warp.block)),
                   size = launch.cluster[axis];
    return is("%ctaid")           ? block
           : is("%ntid")          ? launch.block[axis]
           : is("%nctaid")        ? launch.grid[axis]
           : is("%clusterid")     ? block / size
           : is("%nclusterid")    ? launch.grid[axis] / size
           : is("%cluster_ctaid") ? block % size
                                  : size;
  }
  return name == "shared"               ? warp.block << RANK_SHIFT
         : name == "data"               ? uintptr_t(launch.globals.back().begin)
         : name == "%laneid"            ? lane
         : name == "%warpid"            ? warp.within
         : name == "%cluster_ctarank"   ? warp.block
         : name == "%cluster_nctarank"  ? core->blocks
         : name == "%dynamic_smem_size" ? launch.dynamic_shared_bytes
                                        : core->block_numbers[warp.block] % 64;
}

static void start_warp(Warp& warp) {
  const Kernel& kernel = *machine->kernel;
  const unsigned* size = core->launch->block;
  const unsigned lanes = std::min(LANES, size[0] * size[1] * size[2] - warp.within * LANES);
  warp.live = ALL >> (LANES - lanes), warp.groups.assign(1, {0, warp.live});
  // All ones is a NaN, so that what was never written shows.
  memset(warp.registers, 0xff, kernel.lasting * sizeof(Register));
  memset(warp.local, 0xff, LANES * kernel.local_bytes);
  for (const auto& [slot, name] : kernel.specials) {
    Word* values = warp.registers[slot].lanes;
    const bool varies = !name.compare(0, 4, "%tid") || name == "%laneid";
    for (unsigned l = 0; l < LANES; ++l)
      values[l] = varies || !l ? special(name, warp, l) : *values;
  }
}

}  // namespace ptx

void simt::prepare_launch(Launch& launch) {
  // Each launch has the module's variables as they start.
  static std::vector<int64_t> data;
  const std::vector<int64_t>& initial = ((const ptx::Kernel*)launch.kernel)->data;
  if (initial.empty()) return;
  data.resize(initial.size() + 32);
  char* begin = (char*)data.data() + -uintptr_t(data.data()) % 256;
  memcpy(begin, initial.data(), 8 * initial.size());
  launch.add_buffer({begin, 8 * initial.size(), true, -1});
}

void simt::run_clusters() {
  using namespace ptx;
  Core& c = *core;
  Machine& m = *(machine = (Machine*)(c.scheduler = c.scheduler ?: new Machine()));
  const Kernel& kernel = *(m.kernel = (const Kernel*)c.launch->kernel);
  m.registers.resize(std::max<size_t>(m.registers.size(), c.warps * kernel.registers));
  m.local.resize(c.warps * LANES * kernel.local_bytes + 1);
  for (unsigned w = 0; w < c.warps; ++w)
    m.warps[w] = {w,
                  w / c.block_warps,
                  w % c.block_warps,
                  0,
                  m.registers.data() + w * kernel.registers,
                  m.local.data() + w * LANES * kernel.local_bytes};
  while (next_cluster()) {
    for (Machine::Part*& part : m.parts) delete part, part = nullptr;
    for (unsigned block = 0; block < c.blocks; ++block) {
      m.live_warps[block] = c.block_warps;
      for (SharedArray array : kernel.arrays) {
        const uint32_t begin = in_block(array.begin, block);
        add_array({0, begin,
                   begin + (array.end ? array.end - array.begin : c.launch->dynamic_shared_bytes)});
      }
    }
    if (c.blocks > 1) start_tracking();
    for (unsigned w = 0; w < c.warps; ++w) start_warp(m.warps[w]);
    m.polls = 0, run_cluster();
  }
}
