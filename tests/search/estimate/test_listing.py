import pytest
from support.products import program_of

from tensorize.search.estimate import run as estimate
from tensorize.search.estimate.listing import read_kernel
from tensorize.search.extract import extract

NVIDIA = """
other:
        /*0000*/  HMMA.16816.F32 R0, R1 ;
k:
.text.k:
        /*0000*/  MOV R1, c[0x0][0x28] ;
.L_x_0:
        /*0010*/  HMMA.16816.F32 R0, R1 ;
.L_x_1:
        /*0020*/  HMMA.16816.F32 R0, R1 ;
        /*0030*/  HMMA.16816.F32 R0, R1 ;
        /*0040*/  @P0 BRA `(.L_x_1) ;
        /*0050*/  @P1 BRA `(.L_x_0) ;
        /*0060*/  @P1 BRA `(.L_x_2) ;
.L_x_2:
        /*0070*/  EXIT ;
"""
AMD = """
0000000000001700 <k>:
\tv_mfma v[0:3], 0       // 000000001700: D3CD0034
0000000000001708 <L0>:
\tv_mfma v[0:3], v[0:3]  // 000000001708: D3CD0034
\ts_cbranch_scc1 L0      // 000000001710: BF880006
0000000000002a00 <__truncsfhf2>:
\ts_nop 0
"""


def test_the_main_loop_is_the_innermost_with_products():
    def read(text, product):
        code = read_kernel({"unit.s": text.encode()}, "k", product)
        return code and (
            (code.instructions, code.products),
            len(code.main_loop),
            code.loop_products,
        )

    assert read(NVIDIA, "HMMA") == ((8, 3), 3, 2)
    assert read(AMD, "v_mfma") == ((3, 2), 2, 1)
    assert read(AMD.replace("scc1 L0", "scc1 L1"), "v_mfma") == ((3, 2), 0, 0)
    assert read(AMD, "HMMA") is None


@pytest.mark.parametrize(
    "target, dtype",
    [
        *((x, "float16") for x in ("cuda:sm_80", "rocm:gfx1100", "intel:pvc")),
        *((x, "float32") for x in ("cuda:sm_80", "x86:avx2", "aarch64:neon")),
    ],
)
def test_real_listings_show_their_main_loop(target, dtype):
    program = program_of(target, dtype, m=1024, n=1024, k=512)
    (task,), (kernel,) = extract([program]), program.kernels
    (compiled,) = estimate.compile_all(program.target, kernel, [task.default])
    assert 1 < compiled.code.loop_products < len(compiled.code.main_loop)
    assert len(compiled.code.main_loop) < compiled.code.instructions
    assert (compiled.registers > 0) == (program.target.executor != "cpu")
