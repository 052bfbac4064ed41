"""Quantise an image model with ONNX Runtime's tool: `python quantize.py SOURCE PATH`.

It runs as a process of its own, because the tool sets up logging for the whole process.
"""

import sys

import numpy as np
import onnx
from onnxruntime import quantization

_CALIBRATION_IMAGES = 2


class _Noise(quantization.CalibrationDataReader):
    """It has the mean and variance of a normalised image, and needs no data set."""

    def __init__(self, image: onnx.ValueInfoProto) -> None:
        shape = [axis.dim_value or 1 for axis in image.type.tensor_type.shape.dim]
        random = np.random.default_rng(0)
        self._inputs = (
            {image.name: random.standard_normal(shape, np.float32)}
            for _ in range(_CALIBRATION_IMAGES)
        )

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def quantize(source: str, path: str) -> None:
    quantization.quantize_static(
        source,
        path,
        _Noise(onnx.load(source, load_external_data=False).graph.input[0]),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )


if __name__ == "__main__":
    quantize(*sys.argv[1:])
