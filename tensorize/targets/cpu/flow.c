/* The arithmetic of sizes, and the words in which a run says why it stopped. */
#include <string.h>

/* A formula may multiply several sizes before any of them is checked. */
typedef __int128 wide;

static wide modulo(wide a, wide b) { return b ? (a % b + b) % b : 0; }
static wide quotient(wide a, wide b) { return b ? (a - modulo(a, b)) / b : a; }
static int32_t saturated(wide x) { return x > INT32_MAX ? INT32_MAX : x < -INT32_MAX ? -INT32_MAX : x; }

static int stopped(int32_t *words, int32_t check, int64_t value) {
  words[0] = check;
  memcpy(words + 1, &value, sizeof value);
  return 0;
}
