/* The x86 matrix and dot-product instructions in portable C, after the "Operation" and exception
 * sections of Intel's Software Developer's Manual. Nothing here knows how kernels use them.
 * Vectors are passed by address, so that no calling convention for them is involved. */
#include <math.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

/* ---- What the host reads after a run ---- */

enum { COUNTERS = 64, BANKS = 64 };
/* Threads spread over banks, so that they seldom share a cache line. */
static _Alignas(64) atomic_llong counts[BANKS][COUNTERS];
static atomic_uint threads_seen;
static _Thread_local atomic_llong *bank;
static const char *_Atomic first_fault;

void emulated_count(int32_t counter, int64_t n) {
  if (!bank) bank = counts[threads_seen++ % BANKS];
  atomic_fetch_add_explicit(bank + counter, n, memory_order_relaxed);
}

int64_t emulated_take_count(int32_t counter) {
  int64_t total = 0;
  for (int i = 0; i < BANKS; i++) total += atomic_exchange(&counts[i][counter], 0);
  return total;
}

const char *emulated_take_fault(void) { return atomic_exchange(&first_fault, 0); }

/* The chip would end the process. Here the instruction does nothing, and the run fails after. */
static int fault_if(int condition, const char *message) {
  const char *none = 0;
  if (condition) atomic_compare_exchange_strong(&first_fault, &none, message);
  return condition;
}

/* ---- Arithmetic ---- */

static inline float from_bits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, 4);
  return x;
}

static inline uint32_t to_bits(float x) {
  uint32_t bits;
  memcpy(&bits, &x, 4);
  return bits;
}

/* LLVM moves a bfloat16 through a float where the host has no such type, and older compilers'
 * libraries lack the way back. The value is exact, and returns in the low bits of the register. */
float __truncsfbf2(float x) { return from_bits(to_bits(x) >> 16); }

#define SIGN 0x80000000u
#define EXPONENT 0x7f800000u
#define QUIET 0x00400000u
#define DEFAULT_NAN 0xffc00000u
#define ONE 0x3f800000u

static inline uint32_t choose(int condition, uint32_t yes, uint32_t no) {
  return (yes & -(uint32_t)condition) | (no & ~-(uint32_t)condition);
}

static inline int is_nan(uint32_t x) { return (int32_t)(x & ~SIGN) > (int32_t)EXPONENT; }

static inline double denormal_as_zero(uint32_t x) {
  return from_bits(choose((x & EXPONENT) != 0, x, x & SIGN));
}

/* a * b + c, rounded once to nearest even, with denormal inputs and results taken as zero.
 * The product has at most 24 bits, so rounding the sum to double first changes nothing. */
static inline uint32_t flushing_fma(uint32_t a, uint32_t b, uint32_t c) {
  double sum = denormal_as_zero(a) * denormal_as_zero(b) + denormal_as_zero(c);
  uint32_t result = to_bits((float)sum);
  /* x86 judges a result tiny after rounding it as if the exponent had no bound. */
  int tiny = fabsf((float)(sum * 0x1p32)) < 0x1p-94f;
  result = choose(tiny, result & SIGN, result);
  result = choose(is_nan(result), DEFAULT_NAN, result);
  result = choose(is_nan(c), c | QUIET, result);
  result = choose(is_nan(b), b | QUIET, result);
  return choose(is_nan(a), a | QUIET, result);
}

static inline uint32_t even_bfloat(uint32_t pair) { return pair << 16; }
static inline uint32_t odd_bfloat(uint32_t pair) { return pair & 0xffff0000u; }

/* As a float's bits. A half's denormals are normal there, and so are kept. */
static inline uint32_t even_half(uint32_t pair) {
  const uint32_t size = (pair & 0x7fff) << 13, sign = (pair & 0x8000) << 16;
  const uint32_t normal = size + choose(size >= 0x0f800000, 0x70000000, 0x38000000);
  return choose(size < 0x00800000, to_bits((pair & 0x3ff) * 0x1p-24f), normal) | sign;
}

static inline float e5m2(uint8_t bits) { return from_bits(even_half(bits << 8)); }
static inline float e4m3(uint8_t bits) {
  const float value = from_bits(even_half((bits & 0x80) << 8 | (bits & 0x7f) << 7)) * 256;
  return (bits & 0x7f) == 0x7f ? NAN : value;
}

static inline int32_t byte_of(uint32_t dword, int i, int is_signed) {
  int32_t byte = dword >> 8 * i & 255;
  return is_signed ? (byte ^ 128) - 128 : byte;
}

/* Sums are unsigned so that they wrap, as the instructions' do. */
static inline uint32_t dot_of_bytes(uint32_t a, int a_signed, uint32_t b, int b_signed) {
  uint32_t sum = 0;
  for (int i = 0; i < 4; i++) sum += byte_of(a, i, a_signed) * byte_of(b, i, b_signed);
  return sum;
}

static inline uint32_t dot_of_words(uint32_t a, uint32_t b) {
  return (uint32_t)((int16_t)a * (int16_t)b) + (uint32_t)((int16_t)(a >> 16) * (int16_t)(b >> 16));
}

/* ---- Vector instructions, over 32-bit lanes ---- */

typedef uint32_t *restrict Result;
typedef const uint32_t *Vector;

void emulated_vdpbf16ps(int32_t lanes, Result out, Vector c, Vector a, Vector b) {
  for (int i = 0; i < lanes; i++) {
    uint32_t odd_first = flushing_fma(odd_bfloat(a[i]), odd_bfloat(b[i]), c[i]);
    out[i] = flushing_fma(even_bfloat(a[i]), even_bfloat(b[i]), odd_first);
  }
}

void emulated_vcvtneps2bf16(int32_t lanes, uint16_t *restrict out, Vector a) {
  for (int i = 0; i < lanes; i++) {
    const uint32_t x = choose((a[i] & EXPONENT) != 0, a[i], a[i] & SIGN);
    out[i] = choose(is_nan(x), x | QUIET, x + 0x7fff + (x >> 16 & 1)) >> 16;
  }
}

void emulated_vpdpbusd(int32_t lanes, Result out, Vector c, Vector a, Vector b) {
  for (int i = 0; i < lanes; i++) out[i] = c[i] + dot_of_bytes(a[i], 0, b[i], 1);
}

void emulated_vpdpwssd(int32_t lanes, Result out, Vector c, Vector a, Vector b) {
  for (int i = 0; i < lanes; i++) out[i] = c[i] + dot_of_words(a[i], b[i]);
}

void emulated_vpmaddwd(int32_t lanes, Result out, Vector a, Vector b) {
  for (int i = 0; i < lanes; i++) out[i] = dot_of_words(a[i], b[i]);
}

/* Its lanes have 16 bits. */
void emulated_vpmaddubsw(int32_t lanes, int16_t *out, const uint8_t *a, const int8_t *b) {
  for (int i = 0; i < lanes; i++) {
    int sum = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
    out[i] = sum > INT16_MAX ? INT16_MAX : sum < INT16_MIN ? INT16_MIN : sum;
  }
}

/* ---- AMX, palette 1. Each thread has its own tiles, as on the chip. ---- */

enum { TILES = 8, ROWS = 16, DWORDS = 16 };
typedef struct {
  int rows, bytes;
  uint32_t data[ROWS][DWORDS];
} Tile;
static _Thread_local struct {
  int configured, start_row;
  Tile tile[TILES];
} amx;

void emulated_tilerelease(void) { memset(&amx, 0, sizeof amx); }

void emulated_ldtilecfg(const uint8_t *config) {
  emulated_tilerelease();
  if (config[0] == 0) return;
  if (fault_if(config[0] != 1, "#GP: LDTILECFG names a palette other than 0 and 1")) return;
  int reserved = 0;
  for (int i = 0; i < 64; i++)
    if ((i >= 2 && i < 16) || (i >= 32 && i < 48) || i >= 56) reserved |= config[i];
  if (fault_if(reserved, "#GP: a reserved byte of LDTILECFG's operand is not zero")) return;
  for (int t = 0; t < TILES; t++) {
    int bytes = config[16 + 2 * t] | config[17 + 2 * t] << 8, rows = config[48 + t];
    if (fault_if(rows > ROWS || bytes > 4 * DWORDS, "#GP: LDTILECFG sets a tile over 16 x 64") ||
        fault_if(!rows != !bytes, "#GP: LDTILECFG gives a tile rows or columns, but not both"))
      return;
    amx.tile[t].rows = rows;
    amx.tile[t].bytes = bytes;
  }
  amx.start_row = config[1];
  amx.configured = 1;
}

static Tile *configured_tile(uint8_t t) {
  if (fault_if(!amx.configured, "#UD: a tile is used before LDTILECFG on its thread") ||
      fault_if(t >= TILES, "#UD: there are only eight tiles") ||
      fault_if(!amx.tile[t].rows, "#UD: a tile is used that LDTILECFG left out"))
    return 0;
  return &amx.tile[t];
}

static Tile *tile_of_dwords(uint8_t t) {
  Tile *tile = configured_tile(t);
  return !tile || fault_if(tile->bytes % 4, "#UD: a tile's row is not whole dwords") ? 0 : tile;
}

static Tile *tile_to_move(uint8_t t) {
  Tile *tile = tile_of_dwords(t);
  return !tile || fault_if(amx.start_row >= tile->rows, "#UD: start_row is past a tile") ? 0 : tile;
}

void emulated_tilezero(uint8_t t) {
  Tile *tile = configured_tile(t);
  if (!tile) return;
  memset(tile->data, 0, sizeof tile->data);
  amx.start_row = 0;
}

void emulated_tileloadd(uint8_t t, const char *base, int64_t stride) {
  Tile *tile = tile_to_move(t);
  if (!tile) return;
  for (int r = amx.start_row; r < tile->rows; r++)
    memcpy(tile->data[r], base + r * stride, tile->bytes);
  amx.start_row = 0;
}

void emulated_tilestored(uint8_t t, char *base, int64_t stride) {
  Tile *tile = tile_to_move(t);
  if (!tile) return;
  for (int r = amx.start_row; r < tile->rows; r++)
    memcpy(base + r * stride, tile->data[r], tile->bytes);
  amx.start_row = 0;
}

typedef struct {
  Tile *c, *a, *b;
} Product;

static int begin_product(Product *p, uint8_t c, uint8_t a, uint8_t b) {
  *p = (Product){tile_of_dwords(c), tile_of_dwords(a), tile_of_dwords(b)};
  if (!p->c || !p->a || !p->b ||
      fault_if(c == a || c == b || a == b, "#UD: a tile product names a tile twice") ||
      fault_if(p->c->rows != p->a->rows || p->c->bytes != p->b->bytes ||
                   p->a->bytes / 4 != p->b->rows,
               "#UD: the shapes of a tile product do not agree"))
    return 0;
  amx.start_row = 0;
  return 1;
}

/* Even and odd elements are summed apart, from zero, and only then added to C. */
static inline void pair_product(uint8_t c, uint8_t a, uint8_t b, uint32_t (*widen)(uint32_t)) {
  Product p;
  if (!begin_product(&p, c, a, b)) return;
  for (int m = 0; m < p.c->rows; m++) {
    uint32_t even[DWORDS] = {0}, odd[DWORDS] = {0}, row[DWORDS];
    for (int k = 0; k < p.b->rows; k++)
      for (int n = 0; n < DWORDS; n++) {
        uint32_t x = p.a->data[m][k], y = p.b->data[k][n];
        even[n] = flushing_fma(widen(x), widen(y), even[n]);
        odd[n] = flushing_fma(widen(x >> 16), widen(y >> 16), odd[n]);
      }
    for (int n = 0; n < DWORDS; n++)
      row[n] = flushing_fma(p.c->data[m][n], ONE, flushing_fma(even[n], ONE, odd[n]));
    memcpy(p.c->data[m], row, p.c->bytes);
  }
}

void emulated_tdpbf16ps(uint8_t c, uint8_t a, uint8_t b) { pair_product(c, a, b, even_bfloat); }
void emulated_tdpfp16ps(uint8_t c, uint8_t a, uint8_t b) { pair_product(c, a, b, even_half); }

/* A row's 64 products are added exactly, which a double comes close to, and then rounded. */
static inline void float8_product(uint8_t c, uint8_t a, float (*of_a)(uint8_t), uint8_t b,
                                  float (*of_b)(uint8_t)) {
  Product p;
  if (!begin_product(&p, c, a, b)) return;
  for (int m = 0; m < p.c->rows; m++)
    for (int n = 0; n < p.c->bytes / 4; n++) {
      double sum = 0;
      for (int k = 0; k < 4 * p.b->rows; k++)
        sum += of_a(p.a->data[m][k / 4] >> k % 4 * 8) * of_b(p.b->data[k / 4][n] >> k % 4 * 8);
      p.c->data[m][n] = flushing_fma(to_bits(sum), ONE, p.c->data[m][n]);
    }
}

void emulated_tdpbf8ps(uint8_t c, uint8_t a, uint8_t b) { float8_product(c, a, e5m2, b, e5m2); }
void emulated_tdpbhf8ps(uint8_t c, uint8_t a, uint8_t b) { float8_product(c, a, e5m2, b, e4m3); }
void emulated_tdphbf8ps(uint8_t c, uint8_t a, uint8_t b) { float8_product(c, a, e4m3, b, e5m2); }
void emulated_tdphf8ps(uint8_t c, uint8_t a, uint8_t b) { float8_product(c, a, e4m3, b, e4m3); }

static inline void byte_product(uint8_t c, uint8_t a, int a_signed, uint8_t b, int b_signed) {
  Product p;
  if (!begin_product(&p, c, a, b)) return;
  for (int m = 0; m < p.c->rows; m++) {
    uint32_t row[DWORDS];
    memcpy(row, p.c->data[m], sizeof row);
    for (int k = 0; k < p.b->rows; k++)
      for (int n = 0; n < DWORDS; n++)
        row[n] += dot_of_bytes(p.a->data[m][k], a_signed, p.b->data[k][n], b_signed);
    memcpy(p.c->data[m], row, p.c->bytes);
  }
}

void emulated_tdpbssd(uint8_t c, uint8_t a, uint8_t b) { byte_product(c, a, 1, b, 1); }
void emulated_tdpbsud(uint8_t c, uint8_t a, uint8_t b) { byte_product(c, a, 1, b, 0); }
void emulated_tdpbusd(uint8_t c, uint8_t a, uint8_t b) { byte_product(c, a, 0, b, 1); }
void emulated_tdpbuud(uint8_t c, uint8_t a, uint8_t b) { byte_product(c, a, 0, b, 0); }
