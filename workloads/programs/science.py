"""Physics, chemistry and graphs, and shapes from the TCCG and DeepBench benchmarks."""

import numpy as np
from numpy import ndarray

from tensorize.workloads.programs.program import expression, onnx_graph, tensor_ir


@onnx_graph(
    """(float[3,1,1024] position, float[1024] mass) => (float[3,1024] out) {
        here = Transpose <perm = [0, 2, 1]> (position)
        offsets = Sub (position, here)
        squared = ReduceSumSquare (offsets, first)
        softened = Add (squared, softening)
        distance = Sqrt (softened)
        cubed = Mul (softened, distance)
        pull = Div (mass, cubed)
        pulls = Mul (pull, offsets)
        out = ReduceSum <keepdims = 0> (pulls, last)
    }""",
    first=np.array([0], "int64"),
    last=np.array([-1], "int64"),
    softening=np.float32(0.01),
)
def n_body(position: ndarray, mass: ndarray) -> ndarray:
    offsets = position - position.transpose(0, 2, 1)
    softened = np.einsum("dij,dij->ij", offsets, offsets) + 0.01
    return np.einsum("dij,ij->di", offsets, mass / (softened * np.sqrt(softened)))


@expression(
    "out[i,j,k,l] += c[p,i] * c[q,j] * integrals[p,q,r,s] * c[r,k] * c[s,l]",
    "float32",
    **dict.fromkeys("ijklpqrs", 32),
)
def orbital_transform(c: ndarray, integrals: ndarray) -> ndarray:
    for _ in range(4):
        integrals = np.tensordot(integrals, c, (0, 0))
    return integrals


@tensor_ir("""
    def relax_edges(length: T.Buffer((384, 384)), out: T.Buffer((384, 384))):
        for i, j in T.grid(384, 384):
            out[i, j] = length[i, j]
            for k in range(384):
                out[i, j] = T.min(out[i, j], length[i, k] + length[k, j])
""")
def shortest_paths(length: ndarray) -> ndarray:
    return np.minimum(length, [(row[:, None] + length).min(0) for row in length])


@tensor_ir("""
    def sparse_product(
        value: T.Buffer((4096, 16)),
        column: T.Buffer((4096, 16), "int32"),
        dense: T.Buffer((4096, 64)),
        out: T.Buffer((4096, 64)),
    ):
        for i, j in T.grid(4096, 64):
            out[i, j] = T.float32(0)
            for k in range(16):
                out[i, j] += value[i, k] * dense[column[i, k], j]
""")
def sparse_product(value: ndarray, column: ndarray, dense: ndarray) -> ndarray:
    return (value[:, None] @ dense[column])[:, 0]


@expression("adb,cd->cba", a=384, b=384, c=24, d=384)
def tccg_intensli(A: ndarray, B: ndarray) -> ndarray:
    return (B @ A).transpose(1, 2, 0)


@expression("ceda,dbe->cba", a=96, b=84, c=84, d=84, e=96)
def tccg_ccsd(A: ndarray, B: ndarray) -> ndarray:
    return B.transpose(1, 2, 0).reshape(84, -1) @ A.reshape(84, -1, 96)


@expression("km,nk->nm", m=35, n=700, k=2048)
def deepbench_speech(A: ndarray, B: ndarray) -> ndarray:
    return B @ A
