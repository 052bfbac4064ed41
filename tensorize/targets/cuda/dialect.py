"""CUDA's spelling of barriers, vector accesses, shuffles and asynchronous copies."""

from tvm import tirx

from tensorize.intrin.nvidia.emitters import PTX_TYPES, device_call
from tensorize.kernels.simt.device import Statement
from tensorize.tir.expressions import Expr, cast, dtype_of

WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}
SHARED_ADDRESS = '"r"((unsigned)__cvta_generic_to_shared({}))'


class CudaDialect:
    def barrier(self) -> Statement:
        return tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))

    def move(self, to: Expr, source: Expr, nbytes: int) -> Statement:
        body = f"  *({WORDS[nbytes]}*)to = *(const {WORDS[nbytes]}*)source;"
        return device_call(f"move_{nbytes}", body, to=("void*", to), source=("const void*", source))

    def exchange(self, value: Expr, distance: int) -> Expr:
        every_lane = tirx.const(0xFFFFFFFF, "uint32")
        return tirx.call_extern(dtype_of(value), "__shfl_xor_sync", every_lane, value, distance)

    def sealed(self, position: Expr) -> Expr:
        body = '  asm("" : "+r"(position));\n  return position;'
        number = device_call("sealed", body, "int32", position=("int", cast("int32", position)))
        return cast("int64", number)

    def with_all_registers(self, body: Statement) -> Statement:
        one = tirx.const(1, "int32")
        return tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", one, body)

    def round_to_tf32(self, value: Expr) -> Expr:
        body = (
            "  unsigned bits;\n"
            '  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));\n'
            "  return bits;"
        )
        bits = device_call("round_to_tf32", body, "uint32", value=("float", value))
        return tirx.reinterpret("float32", bits)

    def larger(self, a: Expr, b: Expr) -> Expr:
        return tirx.call_pure_extern("float32", "fmaxf", a, b)

    def rough_exp2(self, value: Expr) -> Expr:
        body = (
            "  float power;\n"
            '  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value));\n'
            "  return power;"
        )
        return device_call("rough_exp2", body, "float32", value=("float", value))

    def paired(self, low: Expr, high: Expr, dtype: str) -> Expr:
        kind = PTX_TYPES[dtype]
        body = (
            "  unsigned bits;\n"
            f'  asm("cvt.rn.{kind}x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));\n'
            "  return bits;"
        )
        if dtype == "float16":  # sm_75 has no such instruction
            body = "  half2 both = __floats2half2_rn(low, high);\n  return *(unsigned*)&both;"
        ends = {"low": ("float", low), "high": ("float", high)}
        return device_call(f"paired_{kind}", body, "uint32", **ends)

    def copy_async(self, to: Expr, source: Expr, nbytes: int, is_valid: Expr | None) -> Statement:
        # Only 16 bytes may bypass the first-level cache.
        text = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global [%0], [%1], {nbytes}"
        name, inputs = f"copy_async_{nbytes}", SHARED_ADDRESS.format("to") + ', "l"(source)'
        arguments = {"to": ("void*", to), "source": ("const void*", source)}
        if is_valid is not None:
            name, text = f"{name}_or_zeros", f"{text}, %2"
            inputs += f', "r"(is_valid ? {nbytes} : 0)'
            arguments["is_valid"] = ("int", cast("int32", is_valid))
        body = f'  asm volatile("{text};"\n    :: {inputs} : "memory");'
        return device_call(name, body, "void", **arguments)

    def commit_copies(self) -> Statement:
        return device_call(
            "commit_copies", '  asm volatile("cp.async.commit_group;" ::: "memory");'
        )

    def await_copies(self, pending: int) -> Statement:
        body = f'  asm volatile("cp.async.wait_group {pending};" ::: "memory");'
        return device_call(f"await_copies_{pending}", body)

    def load_matrices(self, to: Expr, line: Expr, count: int, transposed: bool) -> Statement:
        form = f"x{count}" + ".trans" * transposed
        registers = ",".join(f"%{i}" for i in range(count))
        outputs = ", ".join(f'"=r"(((unsigned*)to)[{i}])' for i in range(count))
        body = (
            f'  asm volatile("ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {{{registers}}}, '
            f'[%{count}];"\n    : {outputs}\n    : {SHARED_ADDRESS.format("line")} : "memory");'
        )
        return device_call(f"ldmatrix_{form}", body, to=("void*", to), line=("const void*", line))
