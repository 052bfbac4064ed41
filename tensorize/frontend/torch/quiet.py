"""Keep what PyTorch says of its own workings from our users."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quietly() -> Iterator[None]:
    """PyTorch logs a traceback for errors that we explain, and warns of its own deprecations."""
    loggers = [logging.getLogger(f"torch.{name}") for name in ("export", "onnx")]
    levels = [x.level for x in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
