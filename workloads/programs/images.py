"""Image processing. NumPy has no filter in two dimensions, so it adds up shifted images."""

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view as windows

from tensorize.workloads.programs.program import expression, onnx_graph, tensor_ir

_BELL = np.exp(-(np.linspace(-3, 3, 25, dtype="float32") ** 2) / 2)
GAUSSIAN = _BELL / _BELL.sum()
SOBEL = np.outer([1, 2, 1], [-1, 0, 1]).astype("float32")
RGB_TO_YUV = np.array(
    [[0.299, 0.587, 0.114], [-0.147, -0.289, 0.436], [0.615, -0.515, -0.1]], "float32"
)
_COSINES = np.cos(np.pi / 8 * np.outer(range(8), np.arange(8) + 0.5))
DCT = (_COSINES / np.linalg.norm(_COSINES, axis=1, keepdims=True)).astype("float32")
DEPTHWISE = np.random.default_rng(0).uniform(-1, 1, (64, 1, 13, 13)).astype("float32")


def _correlate(image: ndarray, kernel: ndarray) -> ndarray:
    shifted = windows(image, kernel.shape[-2:], axis=(-2, -1))
    total = np.zeros(shifted.shape[:-2], image.dtype)
    for r, s in np.ndindex(kernel.shape[-2:]):
        total += kernel[..., r, s, None, None] * shifted[..., r, s]
    return total


@onnx_graph(
    """(float[1,1,1024,1024] image) => (float[1,1,1024,1024] out) {
        across = Conv <pads = [0, 12, 0, 12]> (image, row)
        out = Conv <pads = [12, 0, 12, 0]> (across, column)
    }""",
    row=GAUSSIAN.reshape(1, 1, 1, -1),
    column=GAUSSIAN.reshape(1, 1, -1, 1),
)
def gaussian_blur(image: ndarray) -> ndarray:
    across = _correlate(np.pad(image[0, 0], 12), GAUSSIAN[None])
    return _correlate(across, GAUSSIAN[:, None])[None, None]


@onnx_graph(
    """(float[1,1,720,1280] image) => (float[1,1,720,1280] out) {
        gx = Conv <pads = [1, 1, 1, 1]> (image, horizontal)
        gy = Conv <pads = [1, 1, 1, 1]> (image, vertical)
        xx = Mul (gx, gx)
        yy = Mul (gy, gy)
        squared = Add (xx, yy)
        out = Sqrt (squared)
    }""",
    horizontal=SOBEL[None, None],
    vertical=SOBEL.T[None, None],
)
def sobel(image: ndarray) -> ndarray:
    p = np.pad(image[0, 0], 1)
    dx, dy = p[:, 2:] - p[:, :-2], p[2:] - p[:-2]
    gx, gy = dx[:-2] + 2 * dx[1:-1] + dx[2:], dy[:, :-2] + 2 * dy[:, 1:-1] + dy[:, 2:]
    return np.sqrt(gx * gx + gy * gy)[None, None]


@expression("out[y,x] += image[y+r,x+s] * psf[r,s]", y=480, x=640, r=15, s=15)
def lens_blur(image: ndarray, psf: ndarray) -> ndarray:
    return _correlate(image, psf)


@expression(
    "out[y,x] += image[y+r,x+s] * kernel[r,s]", "image=uint8,kernel=int8", y=720, x=1280, r=9, s=9
)
def laplacian_8_bit(image: ndarray, kernel: ndarray) -> ndarray:
    return _correlate(image.astype("int32"), kernel.astype("int32"))


@expression("out[y,x] += scene[y+r,x+s] * patch[r,s]", "uint8", y=240, x=320, r=32, s=32)
def template_match(scene: ndarray, patch: ndarray) -> ndarray:
    return _correlate(scene.astype("int32"), patch.astype("int32"))


@onnx_graph(
    """(float[1,64,56,56] features) => (float[1,64,56,56] out) {
        out = Conv <group = 64, pads = [6, 6, 6, 6]> (features, filters)
    }""",
    filters=DEPTHWISE,
)
def depthwise(features: ndarray) -> ndarray:
    return _correlate(np.pad(features, [(0, 0), (0, 0), (6, 6), (6, 6)]), DEPTHWISE[:, 0])


def _shrinking(old: int, new: int) -> ndarray:
    """The matrix of a triangle filter as wide as two of the new pixels."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    weights = (1 - abs(np.arange(old) - centres[:, None]) * new / old).clip(0)
    return (weights / weights.sum(1, keepdims=True)).astype("float32")


_ROWS, _COLUMNS = _shrinking(720, 224), _shrinking(1280, 224)


@onnx_graph(
    """(float[1,3,720,1280] image) => (float[1,3,224,224] out) {
        out = Resize <mode = "linear", antialias = 1, exclude_outside = 1> (image, , , size)
    }""",
    size=np.array([1, 3, 224, 224], "int64"),
)
def thumbnail(image: ndarray) -> ndarray:
    return _ROWS @ image @ _COLUMNS.T


@onnx_graph(
    """(float[720,1280,1,3] rgb) => (float[720,1280,3] out) {
        weighted = Mul (rgb, matrix)
        out = ReduceSum <keepdims = 0> (weighted, last)
    }""",
    matrix=RGB_TO_YUV,
    last=np.array([-1], "int64"),
)
def rgb_to_yuv(rgb: ndarray) -> ndarray:
    return (rgb.reshape(-1, 3) @ RGB_TO_YUV.T).reshape(720, 1280, 3)


@onnx_graph(
    """(float[90,160,8,8] blocks) => (float[90,160,8,8] out) {
        out = Einsum <equation = "uy,ijyx,vx->ijuv"> (basis, blocks, basis)
    }""",
    basis=DCT,
)
def jpeg_dct(blocks: ndarray) -> ndarray:
    return DCT @ (blocks.reshape(-1, 8) @ DCT.T).reshape(blocks.shape)


@tensor_ir("""
    def dilate(image: T.Buffer((486, 646)), element: T.Buffer((7, 7)), out: T.Buffer((480, 640))):
        for y, x in T.grid(480, 640):
            out[y, x] = T.min_value("float32")
            for r, s in T.grid(7, 7):
                out[y, x] = T.max(out[y, x], image[y + r, x + s] + element[r, s])
""")
def grey_dilation(image: ndarray, element: ndarray) -> ndarray:
    shifted = windows(image, element.shape)
    highest = np.full(shifted.shape[:2], -np.inf, image.dtype)
    for r, s in np.ndindex(element.shape):
        np.maximum(highest, shifted[..., r, s] + element[r, s], out=highest)
    return highest
