// Prints what CuTe, whose kernels are known to be right on an H100, makes of tiles of 128 x 64
// halves. Each line is one instruction's part: the major, the descriptor without its address, the
// address, and the address of each element as [row][k].
#include <cstdio>
#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

using namespace cute;
using GMMA::Major;

alignas(1024) static half_t memory[128 * 64];

template <Major MAJOR, class Atom> void print_parts(Atom atom) {
  auto tile = make_tensor(make_smem_ptr(memory), tile_to_shape(atom, Shape<_128, _64>{}));
  for (int step = 0; step < 4; ++step) {
    auto part = local_tile(tile, Shape<_128, _16>{}, make_coord(0, step));
    auto descriptor = GMMA::make_gmma_desc<MAJOR>(part);
    printf("\npart %s %llu %td", MAJOR == Major::K ? "k" : "mn",
           (unsigned long long)descriptor.desc_ & ~0x3fffull,
           2 * (raw_pointer_cast(part.data()) - memory));
    for (int row = 0; row < 128; ++row)
      for (int k = 0; k < 16; ++k) printf(" %td", 2 * (&part(row, k) - memory));
    printf("\n");
  }
}

template <Major MAJOR> void print_swizzles() {
  print_parts<MAJOR>(GMMA::Layout_INTER_Atom<half_t, MAJOR>{});
  print_parts<MAJOR>(GMMA::Layout_SW32_Atom<half_t, MAJOR>{});
  print_parts<MAJOR>(GMMA::Layout_SW64_Atom<half_t, MAJOR>{});
  print_parts<MAJOR>(GMMA::Layout_SW128_Atom<half_t, MAJOR>{});
}

int main() {
  print_swizzles<Major::K>(), print_swizzles<Major::MN>();
  printf("sums");
  for (int thread = 0; thread < 128; ++thread)
    for (int i = 0; i < 64; ++i) printf(" %d", int(GMMA::CLayout_64xN<128>{}(thread, i)));
  printf("\nheld");
  for (int thread = 0; thread < 128; ++thread)
    for (int i = 0; i < 8; ++i) printf(" %d", int(GMMA::ALayout_64x16{}(thread, i)));
  printf("\n");
}
