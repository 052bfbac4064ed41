"""Build and run a C program against an export, or call its library from this process."""

import ctypes
import math
import os
import subprocess
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from tensorize.runtime.dlpack import DLTensor, tensor_in

USER = Path(__file__).with_name("export_user.c")


def build_arguments(folder):
    folder = Path(folder).absolute()
    return USER, "-I", folder, "-L", folder, "-ltensorize", "-pthread", "-o", folder / "user"


def write_cases(folder, cases):
    paths = [Path(folder, f"case{at}") for at in range(len(cases))]
    for path, inputs in zip(paths, cases, strict=True):
        parts = (np.int64([x.ndim, *x.shape]).tobytes() + x.tobytes() for x in inputs.values())
        path.write_bytes(b"".join(parts))
    return list(map(str, paths))


def read_outputs(case, specs):
    with open(f"{case}.out", "rb") as file:
        for spec in specs:
            shape = np.fromfile(file, "int64", np.fromfile(file, "int64", 1)[0])
            yield np.fromfile(file, spec.dtype, math.prod(shape)).reshape(shape)


def run_user(folder, cases, threads=4, **settings):
    """What it printed, and the paths of its cases."""
    paths = write_cases(folder, cases)
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder)} | settings
    command = [Path(folder, "user"), folder, str(threads), *paths]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert not done.stderr, done.stderr
    return done, paths


class Exported:
    """The model of an export."""

    def __init__(self, folder, library=None):
        self.c = c = library or ctypes.CDLL(str(Path(folder, "libtensorize.so")))
        c.tz_load.restype = c.tz_fork.restype = c_void_p
        c.tz_error.restype = c_char_p
        c.tz_run.argtypes = c.tz_run_into.argtypes = [c_void_p, *[c_void_p, c_size_t] * 2]
        c.tz_token.argtypes = [c_void_p, c_int64, c_void_p]
        c.tz_fork.argtypes = c.tz_free.argtypes = c.tz_output_count.argtypes = [c_void_p]
        self.model = self._checked(c.tz_load(os.fsencode(folder), 2))

    def _checked(self, success):
        if not success:
            raise RuntimeError(self.c.tz_error().decode())
        return success

    def run(self, *inputs, model=None):
        count = self.c.tz_output_count(model or self.model)
        made, (given, _) = (POINTER(_Managed) * count)(), _described(inputs)
        self._checked(not self.c.tz_run(model or self.model, given, len(inputs), made, count))
        return [x.contents.taken() for x in made]

    def run_into(self, inputs, outputs):
        (given, _), (wanted, __) = _described(inputs), _described(outputs)
        self._checked(not self.c.tz_run_into(self.model, given, len(inputs), wanted, len(outputs)))

    def token(self, number):
        self._checked(not self.c.tz_token(self.model, number, ctypes.byref(info := _Token())))
        return ctypes.string_at(info.text, info.length), bool(info.ends_generation)


class _Token(ctypes.Structure):
    _fields_ = (("text", c_void_p), ("length", c_size_t), ("ends_generation", c_int))


class _Managed(ctypes.Structure):
    _fields_ = (
        ("tensor", DLTensor),
        ("context", c_void_p),
        ("deleter", ctypes.CFUNCTYPE(None, c_void_p)),
    )

    def taken(self):
        shape, dtype = self.tensor.shape[: self.tensor.ndim], np.dtype(self.tensor.dtype)
        data = ctypes.string_at(self.tensor.data, math.prod(shape) * dtype.itemsize)
        self.deleter(ctypes.addressof(self))
        return np.frombuffer(data, dtype).reshape(shape)


def _described(tensors):
    capsules = [x.__dlpack__() for x in tensors]
    return (DLTensor * len(tensors))(*map(tensor_in, capsules)), capsules
