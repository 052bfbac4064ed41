"""Damaged PTX gives an error of ours or a result: never a traceback, a crash or a hang."""

import collections
import random
import re

import numpy as np
import pytest
from support.peers import Triton

from tensorize import TensorizeError

TOKEN = re.compile(r"[%$]?\w+|\S")
ODD = [
    "",
    "-1",
    "0",
    "99999999999999999999",
    "0x7fffffff",
    "65536",
    "{",
    "}",
    "[",
    "]",
    ",",
    ";",
    "|",
    "!",
    "@",
    "_",
    '"',
    "/*",
    "(",
    "é",
    "\0",
    "0f7F800000",
    "1e999",
    "::",
]


def damaged(text, draw):
    lines = text.split("\n")
    # Rare instructions are as likely as common ones.
    kinds = collections.defaultdict(list)
    for number, line in enumerate(lines):
        kinds[re.sub(r"@\S+|%\w+|[\d\s,]|\$\w+", "", line)].append(number)
    at, other = (draw.choice(draw.choice(list(kinds.values()))) for _ in "ab")
    how, tokens = draw.randrange(12), list(TOKEN.finditer(lines[at]))
    if how == 0:
        return text[: draw.randrange(len(text))]
    if how < 3 or not tokens:
        lines[at] = lines[other] * (how % 2)
        return "\n".join(lines)
    token = draw.choice(tokens)
    alike = [x for x in TOKEN.findall(text) if x[0] == token[0][0] or (x + token[0]).isdigit()]
    new = draw.choice(ODD if how < 6 else TOKEN.findall(lines[other]) or ODD if how < 8 else alike)
    lines[at] = lines[at][: token.start()] + new + lines[at][token.end() :]
    return "\n".join(lines)


@pytest.mark.parametrize("chip", [80, 90, 100])
@pytest.mark.parametrize("count", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_damage_is_named(chip, count):
    types, sides = "*fp16 *fp16 *fp32 i32 i32 i32", {"M": 64, "N": 16, "K": 16}
    name, extra = ("gemm", "B_ROWS") if chip == 80 else ("described_gemm", "ROLES")
    kernel = Triton(name, chip, types, **sides, **{extra: False})
    text = re.sub(r"//.*|\.loc.*|\.section[^}]*}", "", kernel.text)
    draw, kinds = random.Random(count), collections.Counter()
    arrays = (
        np.ones((64, 32), "float16"),
        np.ones((32, 16), "float16"),
        np.ones((64, 16), "float32"),
    )
    for _ in range(count):
        try:
            kernel.run((1,), *arrays, 64, 16, 32, text=damaged(text, draw) or " ", timeout=1)
        except TensorizeError as error:
            assert error.exit_status == 2 and getattr(error, "kind", "") != "crash", error
            kinds[getattr(error, "kind", "")] += 1
    assert {"syntax", "unsupported"} < kinds.keys()
