// Switching between fibers. Only the registers that a call preserves need saving.
#pragma once
#include <cstdint>

extern "C" __attribute__((visibility("hidden"))) void simt_switch(void** save, void* load);

#if defined(__x86_64__)
asm(R"(.pushsection .text
  .p2align 4
simt_switch:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
.popsection)");
constexpr int FRAME_WORDS = 8, RETURN_SLOT = 6;
#elif defined(__aarch64__)
asm(R"(.pushsection .text
  .p2align 4
simt_switch:
  sub sp, sp, #160
  stp x19, x20, [sp, #0];  stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]; stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0];  ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]; ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
.popsection)");
constexpr int FRAME_WORDS = 20, RETURN_SLOT = 11;
#else
#error "The emulator runs on x86-64 and AArch64."
#endif

// The stack pointer to switch to, for `body` to start. It must never return.
inline void* new_fiber(char* stack_end, void (*body)()) {
  void** frame = (void**)(uintptr_t(stack_end) & ~uintptr_t(15)) - FRAME_WORDS;
  frame[RETURN_SLOT] = (void*)body;
  return frame;
}
