"""OpenCL's spelling of barriers, vector accesses and exchanges between lanes."""

from dataclasses import dataclass

from tvm import tirx

from tensorize.intrin.intel.emitters import defined_call, procedure, space_of
from tensorize.kernels.simt.device import Statement
from tensorize.kernels.simt.plain_dialect import PlainDialect
from tensorize.kernels.simt.runs import item_bytes
from tensorize.tir.expressions import Expr, cast, dtype_of, load

WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2", 16: "uint4"}
# Marks a kernel that takes 256 registers for each sub-group, in place of 128.
LARGE_REGISTER_FILE = "tensorize.large_register_file"
# The whole work-group exchanges at once, so local memory serves where sub-groups are absent.
EXCHANGE = """\
#ifdef HAS_SUB_GROUPS
#define EXCHANGE_MEMORY(size)
#define exchange(bits, distance) intel_sub_group_shuffle_xor(bits, distance)
#else
#define EXCHANGE_MEMORY(size) __local ulong exchanged[size];
#define exchange(bits, distance) exchange_through(exchanged, bits, distance)
static inline __attribute__((always_inline))
ulong exchange_through(__local ulong* memory, ulong bits, uint distance) {
  memory[get_local_id(0)] = bits;
  barrier(CLK_LOCAL_MEM_FENCE);
  bits = memory[get_local_id(0) ^ distance];
  barrier(CLK_LOCAL_MEM_FENCE);
  return bits;
}
#endif
"""
PAIRED = """\
static inline __attribute__((always_inline))
uint paired(half low, half high) {
  half2 both;
  both.x = low;
  both.y = high;
  return as_uint(both);
}
"""


@dataclass(frozen=True)
class OpenClDialect(PlainDialect):
    lanes: int

    def move(self, to: Expr, source: Expr, nbytes: int) -> Statement:
        if nbytes < 4 and dtype_of(to) == dtype_of(source):  # so that its array can be in words
            steps = range(nbytes // item_bytes(to))
            pairs = ([_moved(x, step) for x in (to, source)] for step in steps)
            return tirx.stmt_seq(*(tirx.BufferStore(x.source, y, x.indices) for x, y in pairs))
        body = (
            f"  typedef {WORDS[nbytes]} __attribute__((may_alias)) word;\n"
            f"  *({space_of(to)} word*)to = *({space_of(source)} const word*)source;"
        )
        return procedure(f"move_{nbytes}", body, to=("void*", to), source=("const void*", source))

    def exchange(self, value: Expr, distance: int) -> Expr:
        word = f"uint{8 * item_bytes(value)}"
        bits = tirx.reinterpret(word, value)
        other = defined_call("exchange", EXCHANGE, self.lanes, "uint64", bits, distance)
        return tirx.reinterpret(dtype_of(value), cast(word, other))

    def larger(self, a: Expr, b: Expr) -> Expr:
        return tirx.call_pure_extern("float32", "fmax", a, b)

    def rough_exp2(self, value: Expr) -> Expr:
        return tirx.call_pure_extern("float32", "native_exp2", value)

    def paired(self, low: Expr, high: Expr, dtype: str) -> Expr:
        if dtype != "float16":
            return super().paired(low, high, dtype)
        return defined_call("paired", PAIRED, 0, "uint32", cast(dtype, low), cast(dtype, high))

    def with_all_registers(self, body: Statement) -> Statement:
        return tirx.AttrStmt(0, LARGE_REGISTER_FILE, tirx.const(1, "int32"), body)


def _moved(element: Expr, step: int) -> Expr:
    *outer, last = element.indices
    return load(element.source, [*outer, last + step])
