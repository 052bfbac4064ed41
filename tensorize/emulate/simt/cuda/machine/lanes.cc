// Steps by which the lanes of a warp tell each other things. Their last operand is the mask of the
// lanes that take part, which may be at different steps of one kind.
#include "machine.h"

namespace ptx {

struct Meeting {
  Step& x;
  const Instruction* steps[LANES];

  bool is_complete() {
    uint32_t needed = 0;
    FOR_LANES(l, x.lanes) {
      const uint32_t mask = x[x.count() - 1][l];
      if (!(mask >> l & 1))
        act_as(x.warp.number, 1u << l),
            simt_fault(x.site(), "divergence", "the lane is not in its own mask");
      needed |= mask;
    }
    return x.gather(needed, steps);
  }
  Word& operator()(unsigned lane, int operand) const {
    return x.at(steps[lane]->operands[operand])[lane];
  }
  uint32_t members(unsigned lane) const { return (*this)(lane, x.count() - 1) & x.lanes; }
  Outcome give(int operand, const Word* values) const {
    FOR_LANES(l, x.lanes) (*this)(l, operand) = values[l];
    return DONE;
  }
};
#define MEETING(name) \
  Meeting name{x};    \
  if (!name.is_complete()) return x.await(Group::LANES)

// The operands are the result, whether the source was in range, and the ISA's a, b and c.
INSTRUCTION(shuffle) {
  enum Kind { UP, DOWN, BUTTERFLY, INDEX };
  MEETING(of);
  Word values[LANES], found[LANES];
  FOR_LANES(l, x.lanes) {
    const int lane = l, b = of(l, 3) & 31, fixed = of(l, 4) >> 8 & 31, kind = x.option(0);
    const int limit = lane & fixed | of(l, 4) & 31 & ~fixed;
    const int from = kind == UP          ? lane - b
                     : kind == DOWN      ? lane + b
                     : kind == BUTTERFLY ? lane ^ b
                                         : lane & fixed | b & ~fixed;
    found[l] = kind == UP ? from >= limit : from <= limit;
    const int source = found[l] ? from : lane;
    // An absent lane's value is undefined. All ones is a NaN, so that using it shows.
    values[l] = x.lanes >> source & 1 ? of(source, 2) : ~Word(0);
  }
  return of.give(0, values), of.give(1, found);
}

// The results are the members that vote for, and all the members.
INSTRUCTION(ballot) {
  MEETING(of);
  Word votes = 0, values[LANES], members[LANES];
  FOR_LANES(l, x.lanes) votes |= (of(l, 2) & 1) << l;
  FOR_LANES(l, x.lanes) members[l] = of.members(l), values[l] = votes & members[l];
  return of.give(0, values), of.give(1, members);
}

// The results are the members whose value is the lane's own, and all the members.
INSTRUCTION(match) {
  MEETING(of);
  Word values[LANES] = {}, members[LANES];
  FOR_LANES(l, x.lanes) {
    FOR_LANES(other, members[l] = of.members(l))
      values[l] |= Word(!((of(l, 2) ^ of(other, 2)) << x.option(0))) << other;
  }
  return of.give(0, values), of.give(1, members);
}

INSTRUCTION(redux) {
  MEETING(of);
  const Update update{Update::Operation(x.option(0)), Type(x.option(1)), 4};
  Word values[LANES];
  FOR_LANES(l, x.lanes) {
    values[l] = of(l, 1);
    FOR_LANES(other, of.members(l) & ~(1u << l))
      update.apply((char*)&values[l], of(other, 1), 0, false);
  }
  return of.give(0, values);
}

// A chip takes the first lane, but the ISA promises only the same one each time.
INSTRUCTION(elect) {
  MEETING(of);
  Word leaders[LANES], is_leader[LANES];
  FOR_LANES(l, x.lanes) {
    const uint32_t members = of.members(l);
    leaders[l] = core->launch->is_strict ? 31 - __builtin_clz(members) : __builtin_ctz(members);
    is_leader[l] = leaders[l] == l;
  }
  return of.give(0, leaders), of.give(1, is_leader);
}

INSTRUCTION(warp_barrier) {
  MEETING(of);
  for (uint32_t left = x.lanes, members; left; left &= ~members) {
    members = of.members(__builtin_ctz(left));
    act_as(x.warp.number, members), order_lanes(members == x.warp.live);
  }
  return DONE;
}

INSTRUCTION(active_lanes) { return x.fill(0, x.lanes), DONE; }

INSTRUCTION(transpose) {
  NEEDS_LANES(ALL);
  Word values[LANES];
  auto element = [&](int row, int column) {
    return x[1][4 * row + column / 2] >> column % 2 * 16 & 0xffff;
  };
  for (unsigned l = 0; l < LANES; ++l)
    values[l] = element(l % 4 * 2, l / 4) | element(l % 4 * 2 + 1, l / 4) << 16;
  return x.put(0, values), DONE;
}

INSTRUCTION(trap) {
  x.act(), simt_fault(x.site(), "trap", "the kernel trapped, or an assertion failed");
}

}  // namespace ptx
