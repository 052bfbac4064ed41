import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from support.command_line import COMMAND, refusal, run_json
from tvm import tirx

import tensorize
from tensorize import TensorizeError
from tensorize.intrin import registry
from tensorize.support import host
from tensorize.targets.parse import parse_target

EXAMPLE = Path(__file__).parents[2] / "examples" / "int16-dot"
PRODUCT = ["mk,kn->mn", "--size", "m=24,k=30,n=40"]
VPDPBSSD = """
void llvm_x86_avx2_vpdpbssd_256(int lanes, int *out, int *c, signed char *a, signed char *b) {
  for (int n = 0; n < lanes; n++) {
    out[n] = c[n];
    for (int k = 4 * n; k < 4 * n + 4; k++) out[n] += a[k] * b[k];
  }
}"""


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(registry, "_from_plug_ins", None)


def install(folder, name, entry_points):
    """What pip leaves of a package, apart from its modules."""
    info = folder / f"{name.replace('-', '_')}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = [f"{key} = {value}" for key, value in entry_points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[tensorize.instructions]", *lines]))


def signed_bytes(**changes):
    fields = {
        "name": "avx2.vnni.m1n8k4.s8s8.s32",
        "family": "vnni-int8",
        "unit": "dot",
        "shape": (1, 8, 4),
        "a": "int8",
        "b": "int8",
        "c": "int32",
        "needs": {"avxvnniint8"},
        "emit": lambda a, b, c: tirx.call_llvm_pure_intrin(
            c.ty, "llvm.x86.avx2.vpdpbssd.256", c, a, b
        ),
        "disassembly": r"vpdpbssd\s.*%ymm",
        "source": "Intel's manual",
    }
    return tensorize.Instruction(**fields | changes)


def test_a_separate_package_adds_an_instruction_to_every_command(tmp_path):
    files = [x for x in EXAMPLE.iterdir() if x.is_file()]
    assert sum(len(x.read_text().splitlines()) for x in files) < 40
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    install(tmp_path, project["name"], project["entry-points"]["tensorize.instructions"])
    shutil.copy(EXAMPLE / "int16_dot.py", tmp_path)
    name, workload = "avx2.madd.m1n8k2.s16s16.s32", [*PRODUCT, "--dtype", "int16"]
    workload += ["--target", "x86:avx2"]
    assert run_json("check", *workload)["targets"][0]["coverage"] == 0

    def command(*arguments):
        paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {"PYTHONPATH": paths}
        line = [*COMMAND, *arguments, "--json"]
        return json.loads(subprocess.check_output(line, cwd=tmp_path, env=environment))

    (block,) = command("check", *workload)["targets"][0]["blocks"]
    assert (block["status"], block["instruction"]) == ("matched", name)
    if "avx2" in host.features():
        tuned = command("tune", *workload, "--trials", "2", "--db", "own.db")
        assert tuned["trials"] == 2 and not tuned["failed"] and name in tuned["kernels"][0]["key"]
    command("compile", *workload, "-o", "model.tzm", "--emit", "code")
    assert any("vpmaddwd" in x.read_text() for x in (tmp_path / "code").glob("*.s"))
    (checked,) = command("intrin", "verify", "int16-dot", "--target", "x86:avx2")["instructions"]
    assert checked["ok"] and checked["evidence"] in ("hardware", "emulated")


def test_a_registered_instruction_reaches_the_tuning_process(tmp_path):
    (block,) = tensorize.check("mk,kn->mn", sizes="m=8,k=8,n=8").blocks
    own = tensorize.instruction(block.instruction)
    tensorize.register(
        tensorize.Instruction(
            **{x.name: getattr(own, x.name) for x in dataclasses.fields(tensorize.Instruction)}
            | {"name": "mine", "family": "ours", "emit": lambda a, b, c: c + a * b}
        )
    )
    options = {"sizes": "m=24,k=30,n=40", "instruction": "mine", "db": tmp_path / "own.db"}
    tuned = tensorize.tune("mk,kn->mn", trials=2, **options)
    assert (tuned.trials, tuned.failed) == (2, 0) and tuned.kernels[0].key.startswith("mine ")
    assert tensorize.verify("mk,kn->mn", **options).ok


@pytest.mark.parametrize(
    ("semantics", "ok", "evidence"),
    [
        ("", True, "compiled"),
        (VPDPBSSD, True, "emulated"),
        (VPDPBSSD.replace("signed char *a", "unsigned char *a"), False, "emulated"),
        ("llvm_x86_avx2_vpdpbssd_256 is not C", False, "compiled"),
    ],
    ids=["none", "right", "wrong", "broken"],
)
def test_it_brings_its_semantics_or_is_only_compiled(semantics, ok, evidence):
    from tensorize.measure.instructions import verify_instruction

    tensorize.register(signed_bytes(semantics=semantics))
    (record,) = registry.select("vnni-int8")
    check = verify_instruction(record, parse_target("x86:sierraforest"), emulate=True)
    assert (check.ok, check.evidence) == (ok, evidence), check.detail


def test_only_chips_with_the_feature_use_it():
    tensorize.register(signed_bytes())
    options = {"sizes": "m=24,k=32,n=40", "dtype": "int8"}
    chosen = [
        tensorize.check("mk,kn->mn", target, **options).blocks[0].instruction
        for target in ("x86:sierraforest", "x86:alderlake")
    ]
    assert chosen[0] == signed_bytes().name != chosen[1]
    model = tensorize.compile("mk,kn->mn", "x86:sierraforest", emulate=True, **options)
    with pytest.raises(TensorizeError, match="semantics"):
        model.run({x.name: np.ones(x.shape, x.dtype) for x in model.inputs})


@pytest.mark.parametrize(
    ("opcode", "evidence"),
    [
        ("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32", "emulated"),
        ("mma.sync.aligned.row.col.m16n8k8.f32.bf16.bf16.f32", "emulated"),
    ],
)
def test_an_instruction_for_a_gpu(opcode, evidence):
    from tvm.backend.cuda.op import cuda_func_call

    from tensorize.measure.instructions import verify_instruction

    source = f"""__device__ void short_mma(void *a, void *b, void *c) {{
      asm volatile("{opcode} {{%0,%1,%2,%3}}, {{%4,%5}}, {{%6}}, {{%0,%1,%2,%3}};"
        : "+f"(((float*)c)[0]), "+f"(((float*)c)[1]), "+f"(((float*)c)[2]), "+f"(((float*)c)[3])
        : "r"(((unsigned*)a)[0]), "r"(((unsigned*)a)[1]), "r"(((unsigned*)b)[0]));
    }}"""
    record = tensorize.Instruction(
        name="short-mma.m16n8k8.bf16.f32",
        family="short-mma",
        unit="matrix",
        shape=(16, 8, 8),
        a=("bfloat16", "k2 k4 m1 m2 m4", "k1 m8"),
        b=("bfloat16", "k2 k4 n1 n2 n4", "k1"),
        c=("float32", "n2 n4 m1 m2 m4", "n1 m8"),
        needs="sm_80",
        emit=lambda a, b, c: cuda_func_call("short_mma", a, b, c, source_code=source),
        disassembly=r"HMMA\.1688\.F32\.BF16",
        source="PTX ISA",
    )
    tensorize.register(record)
    check = verify_instruction(registry.instruction(record.name), emulate=True)
    assert (check.ok, check.evidence) == (True, evidence), check.detail


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "My name"}, "cannot name"),
        ({"name": "none"}, "cannot name"),
        ({"name": "avx2.fma.m1n8k1.f32.f32"}, "is taken"),
        ({"name": "amx"}, "is taken"),
        ({"unit": "tensor"}, "matrix, dot, vector"),
        ({"shape": (8, 4)}, "three whole numbers"),
        ({"shape": (1, 8, 2)}, "fills a 32-bit lane"),
        ({"a": "byte"}, "a='byte'"),
        ({"a": ("int8", "k1", "k2")}, "in one form"),
        ({"needs": set()}, "needs no feature"),
        ({"needs": {"sm_80"}}, "do not hold operands"),
        ({"emit": "vpdpbssd"}, "a function of a, b and c"),
        ({"disassembly": "("}, "regular expression"),
    ],
)
def test_a_faulty_record_is_refused(changes, message):
    with pytest.raises(TensorizeError, match=message):
        tensorize.register(signed_bytes(**changes))
    assert not registry.outside()


@pytest.mark.parametrize("emit", [lambda a, b, c: 1 / 0, lambda a, b, c: a, lambda a: a])
def test_a_faulty_emit_function_is_named(emit):
    tensorize.register(signed_bytes(emit=emit))
    flags = ["--dtype", "int8", "--target", "x86:sierraforest", "-o", os.devnull]
    assert "emit function of avx2.vnni.m1n8k4.s8s8.s32" in refusal("compile", *PRODUCT, *flags)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("def (", "SyntaxError"),
        ("OTHER = 1", "no attribute 'RECORD'"),
        ("RECORD = 1", "int is not an instruction"),
        ("import sys; sys.exit(1)", "SystemExit"),
        ("import tensorize; RECORD = tensorize.Instruction('x')", "TypeError"),
    ],
)
def test_a_broken_plug_in_is_named(text, cause, tmp_path, monkeypatch):
    install(tmp_path, "broken-package", {"mine": "broken_plug_in:RECORD"})
    (tmp_path / "broken_plug_in.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    for arguments in (["intrin", "list"], ["check", *PRODUCT]):
        message = refusal(*arguments)
        assert cause in message and "pip uninstall broken-package" in message
    sys.modules.pop("broken_plug_in", None)


def test_a_plug_in_may_give_several_records_made_from_ours(tmp_path, monkeypatch):
    install(tmp_path, "several", {"mine": "several_records:records"})
    (tmp_path / "several_records.py").write_text(
        "import dataclasses, tensorize\n"
        "def records():\n"
        "    ours = tensorize.instruction('avx2.fma.m1n8k1.f32.f32')\n"
        "    return [dataclasses.replace(ours, name=x, family='copies') for x in 'xy']\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert [x["name"] for x in run_json("intrin", "list", "copies")["instructions"]] == ["x", "y"]
