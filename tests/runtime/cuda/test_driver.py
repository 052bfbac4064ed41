import ctypes
import subprocess

import pytest
from mock_cuda import MockGpu, toolkit_headers

from tensorize.emulate.simt.compiler import find_compiler
from tensorize.errors import MissingToolError
from tensorize.runtime.cuda import driver

# A parameter is described by its size, negated for a float, plus 100 for each level of pointer.
DESCRIBE = """
#define __CUDA_API_VERSION_INTERNAL  // declares every exported name, under that name
#include <cuda.h>
#include <type_traits>
template <class T, class = void> constexpr int size = 0;
template <class T> constexpr int size<T, std::void_t<decltype(sizeof(T))>> = sizeof(T);
template <class T> constexpr int form = std::is_floating_point_v<T> ? -size<T> : size<T>;
template <> constexpr int form<void> = 0;
template <class T> constexpr int form<T*> = 100 + form<std::remove_const_t<T>>;
template <int...> struct Forms {};
template <class... T> Forms<form<T>...> forms(CUresult (*)(T...));
"""


def form(kind):
    if kind in (ctypes.c_void_p, ctypes.c_char_p):
        return 100 + (kind is ctypes.c_char_p)
    if hasattr(kind, "contents"):
        return 100 + form(kind._type_)
    return ctypes.sizeof(kind) * (-1 if kind is ctypes.c_float else 1)


def compiler_errors(prototypes, constants):
    lines = [f"static_assert({name} == {value});" for name, value in constants.items()]
    for name, parameters in prototypes.items():
        forms = ", ".join(str(form(kind)) for kind in parameters)
        lines.append(
            f'static_assert(std::is_same_v<decltype(forms({name})), Forms<{forms}>>, "{name}");'
        )
    command = [find_compiler().path, "-std=c++17", "-fsyntax-only", f"-I{toolkit_headers()}"]
    text = DESCRIBE + "\n".join(lines)
    done = subprocess.run([*command, "-xc++", "-"], input=text, capture_output=True, text=True)
    return [line for line in done.stderr.splitlines() if "error" in line]


def test_prototypes_and_constants_are_the_toolkits():
    assert compiler_errors(driver.PROTOTYPES, driver.CONSTANTS) == []


def test_a_wrong_prototype_would_be_noticed():
    # The name without _v2 is the one from the days of 32-bit addresses.
    assert compiler_errors({"cuMemAlloc": driver.PROTOTYPES["cuMemAlloc_v2"]}, {})


def test_no_driver(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", str(tmp_path / "absent.so"))
    with pytest.raises(MissingToolError, match=r"no NVIDIA driver.*Use a machine with"):
        driver.Driver()


def test_a_driver_that_is_too_old(monkeypatch):
    monkeypatch.setattr(driver, "LIBRARY", "libm.so.6")
    with pytest.raises(MissingToolError, match="too old: it lacks cuInit"):
        driver.Driver()


def test_a_driver_without_a_gpu(tmp_path, monkeypatch):
    MockGpu(tmp_path, monkeypatch).set(gpus=0)
    with pytest.raises(MissingToolError, match="CUDA_ERROR_NO_DEVICE"):
        driver.Driver()
