"""Ask the C++ compiler whether ctypes declarations agree with a vendor's header."""

import ctypes
import subprocess

from tensorize.emulate.simt.compiler import find_compiler

# A type is described by its size, negated for a float, plus 100 for each level of pointer.
DESCRIBE = """
#include <cstddef>
#include <type_traits>
template <class T, class = void> constexpr int size = 0;
template <class T> constexpr int size<T, std::void_t<decltype(sizeof(T))>> =
    std::is_class_v<T> || std::is_function_v<T> ? 0 : sizeof(T);
template <class T> constexpr int form = std::is_floating_point_v<T> ? -size<T> : size<T>;
template <> constexpr int form<void> = 0;
template <class T> constexpr int form<T*> = 100 + form<std::remove_const_t<T>>;
template <int...> struct Forms {};
template <class R, class... T> Forms<form<R>, form<T>...> forms(R (*)(T...));
"""


def form(kind):
    if kind is None:
        return 0
    if kind in (ctypes.c_void_p, ctypes.c_char_p):
        return 100 + (kind is ctypes.c_char_p)
    if hasattr(kind, "contents"):
        return 100 + form(kind._type_)
    return ctypes.sizeof(kind) * (-1 if kind is ctypes.c_float else 1)


def returning_status(prototypes):
    return {name: (ctypes.c_int, *parameters) for name, parameters in prototypes.items()}


def disagreements(header, folder, prototypes, constants):
    """A prototype is the result, then the parameters. A constant's name is any C++ expression."""
    lines = [f"static_assert({name} == {value});" for name, value in constants.items()]
    for name, kinds in prototypes.items():
        forms = ", ".join(str(form(kind)) for kind in kinds)
        lines.append(
            f'static_assert(std::is_same_v<decltype(forms({name})), Forms<{forms}>>, "{name}");'
        )
    command = [find_compiler().path, "-std=c++17", "-fsyntax-only", f"-I{folder}", "-xc++", "-"]
    text = "\n".join([header, DESCRIBE, *lines])
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    return [line for line in done.stderr.splitlines() if "error" in line]
