"""The catalog's two models in PyTorch, as a peer to time against. Bundles carry this file.

They have the same layers and sizes, with made-up weights and batch normalisation folded away.
"""

from __future__ import annotations

import importlib
import statistics
from collections.abc import Callable
from typing import Any

from tensorize.bundle.format import Json
from tensorize.support.errors import MissingToolError

ROUNDS, REPEATS = 9, 20
Layer = Callable[..., Any]


def resnet50(torch: Any, made: Layer) -> Layer:
    functions = torch.nn.functional

    def image(*shape: int) -> Any:
        return made(*shape).contiguous(memory_format=torch.channels_last)

    def convolution(inputs: int, outputs: int, side: int, stride: int = 1) -> Layer:
        weight, bias = image(outputs, inputs, side, side), made(outputs)
        return lambda x: functions.conv2d(x, weight, bias, stride, side // 2)

    def block(inputs: int, width: int, stride: int) -> Layer:
        reduce, expand = convolution(inputs, width, 1), convolution(width, 4 * width, 1)
        spatial = convolution(width, width, 3, stride)
        is_alike = inputs == 4 * width
        shortcut = torch.nn.Identity() if is_alike else convolution(inputs, 4 * width, 1, stride)
        return lambda x: expand(spatial(reduce(x).relu_()).relu_()).add_(shortcut(x)).relu_()

    blocks, channels = [], 64
    for stage, count in enumerate((3, 4, 6, 3)):
        for number in range(count):
            blocks.append(block(channels, 64 << stage, 2 if stage and not number else 1))
            channels = 256 << stage
    pixels, stem = image(1, 3, 224, 224), convolution(3, 64, 7, 2)
    classifier = made(1000, channels), made(1000)

    def run() -> Any:
        x = functions.max_pool2d(stem(pixels).relu_(), 3, 2, 1)
        for layer in blocks:
            x = layer(x)
        return functions.linear(x.mean((2, 3)), *classifier)

    return run


def minilm(torch: Any, made: Layer) -> Layer:
    functions, tokens, width, heads = torch.nn.functional, 128, 384, 12

    def dense(inputs: int, outputs: int) -> Layer:
        weight, bias = made(outputs, inputs), made(outputs)
        return lambda x: functions.linear(x, weight, bias)

    def normalisation() -> Layer:
        scale, bias = made(width), made(width)
        return lambda x: functions.layer_norm(x, (width,), scale, bias)

    def encoder() -> Layer:
        project, merge = dense(width, 3 * width), dense(width, width)
        widen, narrow = dense(width, 4 * width), dense(4 * width, width)
        first, second = normalisation(), normalisation()

        def layer(x: Any) -> Any:
            parts = project(x).view(1, tokens, 3, heads, -1).permute(2, 0, 3, 1, 4)
            context = functions.scaled_dot_product_attention(*parts, attn_mask=mask)
            x = first(merge(context.transpose(1, 2).reshape(1, tokens, width)) + x)
            return second(narrow(functions.gelu(widen(x))) + x)

        return layer

    words, kinds, positions = made(30522, width), made(2, width), made(tokens, width)
    ids = torch.arange(tokens, device=words.device)[None]
    kind, mask = ids % 2, made(1, 1, 1, tokens)
    start, layers = normalisation(), [encoder() for _ in range(6)]

    def run() -> Any:
        x = start(functions.embedding(ids, words) + functions.embedding(kind, kinds) + positions)
        for layer in layers:
            x = layer(x)
        return x

    return run


MODELS = {"resnet50": resnet50, "minilm": minilm}


def time_pytorch(name: str, ordinal: int, time_ours: Callable[[], float]) -> Json:
    """In fp16, replayed as a CUDA graph as ours is, so that Python's own time does not count."""
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError):
        raise MissingToolError("torch cannot be imported") from None
    if not torch.cuda.is_available():
        raise MissingToolError("torch was built without CUDA, or sees no GPU")

    def made(*shape: int) -> Any:
        values = torch.randn(shape, device=f"cuda:{ordinal}")
        return (values / values[0].numel() ** 0.5).half()

    def seconds() -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(REPEATS):
            graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1e3 / REPEATS

    torch.backends.cudnn.benchmark = True
    try:
        with torch.cuda.device(ordinal), torch.no_grad():
            run, graph = MODELS[name](torch, made), torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):  # libraries set themselves up first
                torch.cuda.synchronize()
                for _ in range(3):
                    run()
            torch.cuda.synchronize()
            with torch.cuda.graph(graph):
                run()
            rounds = [(time_ours(), seconds()) for _ in range(ROUNDS)]
    except (RuntimeError, AttributeError, TypeError) as error:  # the last two: an old release
        raise MissingToolError(f"torch failed with {error!r:.200}") from None
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return {"seconds": theirs, "default_seconds": ours, "version": str(torch.__version__)}
