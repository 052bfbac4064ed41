// Blackwell's tensor memory: for each block, 128 lanes of 512 columns of 32 bits. An address has
// the lane in its high half and the column in its low half.
#pragma once
#include "machine.h"

namespace ptx {

constexpr unsigned TENSOR_LANES = 128, TENSOR_COLUMNS = 512;

// What a warp has under way is three engines, whose steps end with its waits and commits.
enum Work { LOADS, STORES, PRODUCTS };
Event open_step(const Step& x, Work work);
// Ends that step, and returns it.
Event close_step(const Step& x, Work work);

// Starts an access to a rectangle of lanes in multiples of 16. Returns its first word, after which
// each lane has TENSOR_COLUMNS.
uint32_t* reach_tensor(const Step& x, unsigned block, uint32_t address, unsigned lanes,
                       unsigned columns, Mode mode, Work work);

}  // namespace ptx
