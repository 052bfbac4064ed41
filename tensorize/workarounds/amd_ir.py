"""Repair the LLVM IR that TVM generates for AMD chips, before it is optimised."""

import re
from collections.abc import Mapping

# Prefixes for the names of what TensorIR cannot say. A loop that LLVM must unroll, or must not; a
# call `MOVE_BYTES_*(to, source)`; a call of an intrinsic whose vectors of i16 are bfloat.
UNROLLED, ROLLED = "unrolled", "rolled"
MOVE, BFLOAT = "tensorize_move", "tensorize_bfloat."
FENCE = '  fence syncscope("workgroup")'
POINTER = r"ptr addrspace\(\d\) (?:[%@][\w.]+|getelementptr .*?@[^)]*\))"
# Version 6, the default, needs ROCm 6.4.
METADATA = """
!llvm.module.flags = !{!0}
!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}
!1 = !{!"llvm.loop.unroll.full"}
!2 = !{!"llvm.loop.unroll.disable"}
"""


def repaired(ir: str, attributes: Mapping[str, str]) -> str:
    """`attributes` are those of each kernel. TVM's own limit a block to 256 threads."""
    # Its alias information is named after addresses, so no two builds would be the same.
    ir = re.sub(r", !\w+ !\d+|^(!|; Function Attrs).*\n| +; preds = .*", "", ir, flags=re.M)
    ir = re.sub(r"^define weak .*?^}\n", "", ir, flags=re.M | re.S)  # for x86's 16-bit floats
    ir = re.sub(r"^attributes #.*\n| #\d+$", "", ir, flags=re.M)
    ir = re.sub(
        r"^define .*amdgpu_kernel void @(\w+)(\(.*\)).*{",
        lambda found: f"define amdgpu_kernel void @{found[1]}{found[2]} {attributes[found[1]]} {{",
        ir,
        flags=re.M,
    )
    for repair in (_fenced, _aligned, _moves, _bfloats):
        ir = repair(ir)
    return _unrolling(re.sub(r"\n{3,}", "\n\n", ir).rstrip() + "\n" + METADATA)


def _fenced(ir: str) -> str:
    """`s_barrier` alone does not wait for a wave's writes to arrive."""
    barrier = r"^  call void @llvm\.amdgcn\.s\.barrier\(\)$"
    return re.sub(barrier, rf"{FENCE} release\n\g<0>\n{FENCE} acquire", ir, flags=re.M)


def _aligned(ir: str) -> str:
    """Arrays get less alignment than they ask for, and a dynamic one must be a declaration."""
    ir = re.sub(r"(= alloca .*, align) \d,", r"\1 16,", ir)
    ir = re.sub(r"^(@\S+ = .*addrspace\(3\) global .* undef).*", r"\1, align 16", ir, flags=re.M)
    return re.sub(r"= (addrspace\(3\) global \[0 x .*\]) undef", r"= external \1", ir)


def _moves(ir: str) -> str:
    """TVM proves too little alignment for wide accesses, and cannot mix types in one."""

    def move(found: re.Match[str]) -> str:
        nbytes, value = int(found[1]), f"%moved{found.start()}"
        kind = f"<{nbytes // 4} x i32>" if nbytes > 4 else f"i{8 * nbytes}"
        to, source = re.findall(POINTER, found[2])
        return (
            f"  {value} = load {kind}, {source}, align {nbytes}\n"
            f"  store {kind} {value}, {to}, align {nbytes}"
        )

    ir = re.sub(rf"^declare void @{MOVE}.*\n", "", ir, flags=re.M)
    return re.sub(rf"^  call void @{MOVE}_(\d+)\w*\((.*)\)$", move, ir, flags=re.M)


def _bfloats(ir: str) -> str:
    """TVM's code generator crashes on bfloat16."""

    def call(found: re.Match[str]) -> str:
        casts: list[str] = []

        def cast(argument: re.Match[str]) -> str:
            name, kind = f"%bfloat{found.start()}.{len(casts)}", f"<{argument[1]} x bfloat>"
            casts.append(f"  {name} = bitcast {argument[0]} to {kind}\n")
            return f"{kind} {name}"

        line = re.sub(r"<(\d+) x i16> %[\w.]+", cast, found[0])
        return "".join(casts) + line.replace(" x i16>", " x bfloat>").replace(BFLOAT, "")

    return re.sub(rf"^.*@{re.escape(BFLOAT)}.*", call, ir, flags=re.M)


def _unrolling(ir: str) -> str:
    """TVM drops the request. Unrolled in TensorIR, the text would be many times as long."""
    loops: list[str] = []

    def mark(latch: re.Match[str]) -> str:
        number = len(loops) + 3
        loops.append(f"!{number} = distinct !{{!{number}, !{1 if latch[1] == UNROLLED else 2}}}\n")
        return f"{latch[0]}, !llvm.loop !{number}"

    latch = rf"^for_next_({UNROLLED}|{ROLLED})_\w*:\n.*\n  br .*"
    return re.sub(latch, mark, ir, flags=re.M) + "".join(loops)
