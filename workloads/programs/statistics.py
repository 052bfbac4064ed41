"""Statistics, and machine learning without networks."""

import numpy as np
from numpy import ndarray

from tensorize.workloads.programs.program import expression, onnx_graph, tensor_ir

FIRST, LAST = np.array([0], "int64"), np.array([-1], "int64")


def _squared_distances(a: ndarray, b: ndarray) -> ndarray:
    return (a * a).sum(1)[:, None] - 2 * (a @ b.T) + (b * b).sum(1)


@onnx_graph(
    """(float[8192,1,64] points, float[32,64] centres) => (float[8192] out) {
        offsets = Sub (points, centres)
        squares = Mul (offsets, offsets)
        distances = ReduceSum <keepdims = 0> (squares, last)
        out = ReduceMin <keepdims = 0> (distances, last)
    }""",
    last=LAST,
)
def kmeans_distances(points: ndarray, centres: ndarray) -> ndarray:
    return _squared_distances(points[:, 0], centres).min(1)


@onnx_graph(
    """(float[8192,1,64] points, int64[8192,1,1] labels) => (float[32,64] out) {
        is_member = Equal (labels, clusters)
        member = Cast <to = 1> (is_member)
        shares = Mul (member, points)
        sums = ReduceSum <keepdims = 0> (shares, first)
        counts = ReduceSum <keepdims = 0> (member, first)
        divisors = Max (counts, one)
        out = Div (sums, divisors)
    }""",
    clusters=np.arange(32, dtype="int64")[:, None],
    first=FIRST,
    one=np.float32(1),
)
def kmeans_update(points: ndarray, labels: ndarray) -> ndarray:
    member = (labels[:, 0] == np.arange(32)).astype(points.dtype)
    return member.T @ points[:, 0] / np.maximum(member.sum(0), 1)[:, None]


@onnx_graph(
    """(float[4096,256] samples) => (float[256,256] out) {
        mean = ReduceMean (samples, first)
        centred = Sub (samples, mean)
        turned = Transpose (centred)
        scatter = MatMul (turned, centred)
        out = Div (scatter, degrees)
    }""",
    first=FIRST,
    degrees=np.float32(4095),
)
def covariance(samples: ndarray) -> ndarray:
    return np.cov(samples, rowvar=False, dtype=samples.dtype)


@expression("out[i,j] += x[n,i] * weight[n] * x[n,j]", n=8192, i=96, j=96)
def weighted_least_squares(x: ndarray, weight: ndarray) -> ndarray:
    return (x.T * weight) @ x


@onnx_graph(
    """(float[256,1,128] queries, float[1024,128] documents) => (float[256,1024] out) {
        products = Mul (queries, documents)
        dots = ReduceSum <keepdims = 0> (products, last)
        query_norms = ReduceL2 <keepdims = 0> (queries, last)
        document_norms = ReduceL2 <keepdims = 0> (documents, last)
        norms = Mul (query_norms, document_norms)
        out = Div (dots, norms)
    }""",
    last=LAST,
)
def cosine_similarity(queries: ndarray, documents: ndarray) -> ndarray:
    a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (queries[:, 0], documents))
    return a @ b.T


@tensor_ir("""
    def match(
        a: T.Buffer((512, 128), "uint8"),
        b: T.Buffer((1024, 128), "uint8"),
        out: T.Buffer((512, 1024), "int32"),
    ):
        for i, j in T.grid(512, 1024):
            out[i, j] = 0
            for k in range(128):
                out[i, j] += (T.int32(a[i, k]) - T.int32(b[j, k])) * (
                    T.int32(a[i, k]) - T.int32(b[j, k])
                )
""")
def sift_matching(a: ndarray, b: ndarray) -> ndarray:
    # float32 has BLAS, and holds these sums exactly.
    return _squared_distances(a.astype("float32"), b.astype("float32")).astype("int32")


@expression("out[i,r] += tensor[i,j,k] * b[j,r] * c[k,r]", i=192, j=160, k=128, r=32)
def cp_decomposition(tensor: ndarray, b: ndarray, c: ndarray) -> ndarray:
    return tensor.reshape(len(tensor), -1) @ (b[:, None] * c).reshape(-1, b.shape[1])
