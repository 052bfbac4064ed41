"""Advice is true: each fix does what it says, and the report describes what `compile` builds."""

import re
from collections import defaultdict

import numpy as np
import onnx
import pytest
from support.command_line import run_json
from support.onnx_graphs import floats, ints, model, node

import tensorize
from tensorize.runtime.artifact import Artifact
from tensorize.targets.parse import FAMILIES, parse_target
from tensorize.workloads import catalog

slow = pytest.mark.slow
ONE_OF_EACH = ["x86:sapphirerapids", "cuda:sm_80", "rocm:gfx942", "intel:pvc", "aarch64:sme"]
CHIPS = [f"{name}:{chip}" for name, family in FAMILIES.items() for chip in family.chips]


def zoo(widest="float64"):
    """Contractions of many forms and types, each with a name of its own, and other operators."""
    inputs = {
        "x": floats(48, 64),
        "row": floats(1, 64),
        "image": floats(1, 16, 18, 18),
        "plane": floats(1, 1, 68, 68),
        "half": floats(2, 33, 40, dtype="float16"),
        "double": floats(24, 24, dtype=widest),
        "bytes": ints(32, 64, dtype="uint8"),
        "chars": ints(32, 64),
        "words": ints(16, 16, dtype="int32"),
    }
    constants = {
        "w": floats(64, 48),
        "filters": floats(32, 16, 3, 3),
        "each": floats(16, 1, 3, 3),
        "taps": floats(1, 1, 5, 5),
        "signed": ints(64, 32),
        "last": np.array([-1]),
    }
    nodes = [
        node("MatMul", "x w", "product", name="dense"),
        node("Softmax", "product", "y0", name="softmax"),
        node("MatMul", "row w", "y1", name="vector"),
        node("Conv", "image filters", "y2", name="convolution", pads=[1] * 4),
        node("Conv", "image each", "y3", name="depthwise", group=16),
        node("Conv", "plane taps", "y4", name="filter"),
        node("Einsum", "half half", "y5", name="gram", equation="bik,bjk->bij"),
        node("MatMul", "double double", "y6", name="widest"),
        node("MatMulInteger", "bytes signed", "y7", name="int8"),
        node("MatMulInteger", "chars signed", "y10", name="signed"),
        node("MatMul", "words words", "y8", name="int32"),
        node("Mul", "x x", "squares", name="norms"),
        node("ReduceSum", "squares last", "y9", name="norms"),
    ]
    return model(nodes, inputs, constants, " ".join(f"y{n}" for n in range(11)))


@pytest.fixture(scope="module")
def zoo_file(tmp_path_factory):
    onnx.save(zoo(), path := tmp_path_factory.mktemp("zoo") / "zoo.onnx")
    return path


def apply_every_fix(*command):
    """Append each suggestion to the command, as a user would. Gives the reasons that had one."""
    (before,) = run_json("check", *command)["targets"]
    fixed = defaultdict(list)
    for at, block in enumerate(before["blocks"]):
        assert (block["reason"] is None) == (block["status"] == "matched"), block
        if reason := block["reason"]:
            offered = re.findall(r"(--instruction \S+) uses", reason["message"])
            for fix in filter(None, (reason["fix"], *offered)):
                fixed[fix].append(at)
    promised = {change["fix"]: change["coverage"] for change in before["changes"]}
    for fix in {*fixed, *promised}:
        (after,) = run_json("check", *command, *fix.split())["targets"]
        assert [x["macs"] for x in after["blocks"]] == [x["macs"] for x in before["blocks"]]
        for at in fixed.get(fix, ()):
            assert after["blocks"][at]["status"] == "matched", (command, before["blocks"][at])
        assert after["coverage"] == promised.get(fix, after["coverage"]), (command, fix)
    return {before["blocks"][at]["reason"]["code"] for among in fixed.values() for at in among}


@pytest.mark.parametrize(
    "chip", [*ONE_OF_EACH, *(pytest.param(x, marks=slow) for x in CHIPS if x not in ONE_OF_EACH)]
)
def test_every_fix_makes_its_block_match(chip, zoo_file):
    records = parse_target(chip).chip.instructions
    weakest = min(records, key=lambda record: record.unit.strength)
    starts = [
        [],
        ["--instruction=none"],
        ["--precision=fp16", "--keep-precision=dense"],
        ["--precision=bf16", f"--instruction={weakest.name}"],
    ]
    codes = {x for flags in starts for x in apply_every_fix(zoo_file, f"--target={chip}", *flags)}
    assert "instruction" in codes
    assert "dtype" in codes or chip not in ("x86:sapphirerapids", "cuda:sm_80", "intel:pvc")


@slow
@pytest.mark.parametrize("chip", ONE_OF_EACH)
def test_every_fix_works_on_the_ordinary_programs(chip):
    assert catalog.members("programs")
    codes = apply_every_fix("programs", f"--target={chip}")
    assert codes | apply_every_fix("programs", f"--target={chip}", "--instruction=none")


SYMBOL = r"(?:contraction|loops|function)_\d+"
# How the assemblers begin a function, or a part that was outlined from one.
START = re.compile(rf"^(?:[0-9a-f]+ <|\.text\.|_*)({SYMBOL})\w*>?:", re.MULTILINE)


def disassembly_by_kernel(folder):
    texts = defaultdict(str)
    for path in folder.glob("*.s"):
        head, *parts = START.split(path.read_text())
        for symbol in re.findall(SYMBOL, path.name):
            texts[symbol] += head
        for symbol, text in zip(parts[::2], parts[1::2], strict=True):
            texts[symbol] += text
    return texts


BUILDS = [
    *((chip, "--precision=bf16") for chip in ONE_OF_EACH),
    *(pytest.param(chip, "--precision=keep", marks=slow) for chip in ONE_OF_EACH),
    *(pytest.param(chip, "--instruction=none", marks=slow) for chip in ONE_OF_EACH),
    *(
        pytest.param(chip, "--precision=bf16", marks=slow)
        for chip in ("x86:znver4", "rocm:gfx1100", "intel:dg2", "aarch64:neoverse-v1")
    ),
    pytest.param("cuda:sm_90", "--precision=fp16", marks=slow),
]


@pytest.mark.parametrize(("chip", "flag"), BUILDS)
def test_check_agrees_with_the_disassembly_kernel_by_kernel(chip, flag, tmp_path):
    onnx.save(zoo("float32" if chip == "intel:dg2" else "float64"), tmp_path / "zoo.onnx")
    command = (tmp_path / "zoo.onnx", f"--target={chip}", flag)
    (report,) = run_json("check", *command)["targets"]
    run_json("compile", *command, "-o", tmp_path / "zoo.tzm", "--emit", tmp_path)
    steps, texts = Artifact.load(tmp_path / "zoo.tzm").plan.steps, disassembly_by_kernel(tmp_path)
    blocks = {block["source"]: block for block in report["blocks"]}
    assert len(blocks) == len(report["blocks"]) >= 10
    assert {x.source for x in steps} == {*blocks, *(x["source"] for x in report["other_operators"])}
    assert flag == "--instruction=none" or report["coverage"] > 0

    # A compiler makes vector instructions of plain loops too, but none of a stronger unit.
    records = parse_target(chip).chip.instructions
    special = re.compile("|".join({x.disassembly for x in records if x.unit != "vector"}))
    found = set()
    for step in steps:
        text, name = texts[step.kernel], blocks.get(step.source, {}).get("instruction")
        assert text, f"{step.kernel} is not in the disassembly"
        claimed = tensorize.instruction(name).disassembly if name else "(?!)"
        for line in filter(special.search, text.splitlines(keepends=True)):
            assert re.search(claimed, line), f"{step.source} is said to run on {name}"
        found |= {step.source} if re.search(claimed, text) else set()
    assert found == {source for source, block in blocks.items() if block["instruction"]}


@pytest.mark.parametrize(("rows", "is_suggested"), [(1, False), (128, True)])
def test_a_lower_precision_is_suggested_only_where_it_gains(rows, is_suggested):
    """Each 4-bit weight would be rounded on every run, which one row does not repay."""
    codes, scales = ints(512, 16, 16, dtype="uint8"), floats(512 * 16)
    product = node("MatMulNBits", "X W S", domain="com.microsoft", K=512, N=512, block_size=32)
    proto = model([product], {"X": (rows, 512)}, {"W": codes, "S": scales})
    report = tensorize.check(proto, "x86:znver4")
    assert bool(report.changes) == ("Fix:" in str(report)) == is_suggested
    assert report.blocks[0].reason.fix == ("--precision bf16" if is_suggested else None)
