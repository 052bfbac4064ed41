// Watches local variables that are lent to an engine.
//
// Each word of the stacks has a mark: that it is lent, or else when it was last touched, and in
// the lowest bit whether it has been written since its thread's last fence.
#include "state.h"

namespace simt {

// A word that engines only read counts them from BEING_READ up.
constexpr uint32_t BEING_READ = 1u << 31, BEING_WRITTEN = ~0u;

static uint32_t& mark_of(const void* address) {
  return core->marks[((const char*)address - core->stacks) / 4];
}

void touch_registers(const void* address, size_t bytes, simt_mode mode, simt_site site) {
  for (uint32_t *mark = &mark_of(address), *last = &mark_of((const char*)address + bytes - 1);
       mark <= last; ++mark) {
    if (*mark == BEING_WRITTEN)
      simt_fault(site, "not-awaited", "%s of an accumulator before the wait for its product",
                 mode == SIMT_READ ? "read" : "write");
    if (*mark > BEING_READ && mode != SIMT_READ)
      simt_fault(site, "not-awaited",
                 "write of an operand's register before the wait for its product");
    if (*mark > BEING_READ) continue;
    const bool written = mode != SIMT_READ || (*mark >= self->register_fence && *mark & 1);
    *mark = core->register_time | written;
  }
}

void free_marks() {
  if (core->marks) munmap(core->marks, core->stack_count * STACK_BYTES);
  core->marks = nullptr, core->register_time = 0;
}

}  // namespace simt

using namespace simt;

void simt_fence_registers() {
  Core& c = *core;
  if (!c.marks) c.marks = (uint32_t*)reserve(c.stack_count * STACK_BYTES);
  self->register_fence = c.register_time += 2;
}

int simt_is_register(const void* address) {
  return size_t((const char*)address - core->stacks) < core->stack_count * STACK_BYTES;
}

void simt_lend_register(const void* address, simt_mode mode, simt_site site) {
  Lane* owner = core->lanes + ((const char*)address - core->stacks) / STACK_BYTES - 1;
  const bool reads = mode == SIMT_READ;
  if (!owner->register_fence)
    self = owner, simt_fault(site, "fence", "no register fence precedes the first product");
  uint32_t& mark = mark_of(address);
  if (reads && mark > BEING_READ && mark != BEING_WRITTEN) return void(++mark);
  if (mark > BEING_READ)
    self = owner, simt_fault(site, "not-awaited",
                             "a product takes a register before the wait for another that has it");
  if (mark >= owner->register_fence && (!reads || mark & 1))
    self = owner, simt_fault(site, "fence", "%s was touched after the last register fence",
                             reads ? "an operand's register" : "an accumulator");
  mark = reads ? BEING_READ + 1 : BEING_WRITTEN;
}

void simt_return_register(const void* address) {
  uint32_t& mark = mark_of(address);
  mark = mark == BEING_WRITTEN || mark == BEING_READ + 1 ? 0 : mark - 1;
}
