// Hopper's instructions, as kernels call them. They take the operands in the order of the text.
#pragma once
#include "../native/partial.h"
#include "instructions.h"
#include "tensor_map.h"

#pragma GCC visibility push(default)
namespace ptx {

// `address` is in the shared window if `shared`, and else generic.
char* pointer(Word address, bool shared, simt_site site);

void mbarrier_init(char* barrier, uint32_t count, simt_site site);
void mbarrier_inval(char* barrier, simt_site site);
// Returns the phase that it arrived in. A count of 0 only expects bytes.
Word mbarrier_arrive(char* barrier, uint32_t count, uint32_t bytes, simt_site site);
bool mbarrier_try_wait(char* barrier, uint32_t parity, simt_site site);

// `threads` is 0 for the whole block.
void named_barrier(uint32_t name, uint32_t threads, bool waits, simt_site site);
void elect(Word* operands, simt_site site);
// What `__launch_bounds__` leaves each thread, or 0 if it does not say.
void start_with_registers(unsigned count);
void setmaxnreg(uint32_t count, bool increases, simt_site site);

const TensorMap& tensor_map_at(Word address, simt_site site);
void tensor_load(Word* operands, simt_site site, int rank, bool im2col);
void tensor_store(Word* operands, simt_site site, int rank);
void bulk_load(Word* operands, simt_site site);
void bulk_store(Word* operands, simt_site site);
void bulk_commit();
void bulk_wait(uint32_t groups_left);

// The accumulators are given by their addresses. If A is in registers, the last four operands are
// the addresses of those, or 0 for one that is not a variable.
void wgmma(Word* operands, simt_site site, Product product, bool a_in_registers);
void wgmma_fence(simt_site site);
void wgmma_commit(simt_site site);
void wgmma_wait(uint32_t groups_left, simt_site site);

}  // namespace ptx
#pragma GCC visibility pop
