"""The guard pages, and tools that are missing or faulty."""

import dataclasses
import os
from pathlib import Path

import numpy as np
import pytest
from support.arm_code import run_at
from support.command_line import refusal, run_json
from support.small_models import floats, prepare, relax_model
from tvm import relax

import tensorize
from tensorize.compiler.build import build
from tensorize.emulate import qemu_tools
from tensorize.intrin.arm import assembly as arm_assembly
from tensorize.intrin.arm import tensorir as arm_tensorir
from tensorize.support import host
from tensorize.support.errors import MissingToolError

INPUTS = {"A": floats(13, 7), "B": floats(7, 11)}
STORED = Path(__file__).parents[1] / "runtime" / "stored" / "v1-sme2.tzm"
REMEDY = "tensorize doctor --install aarch64"


def product():
    return build(prepare("mk,kn->mn", "aarch64:sme2", sizes="m=13,n=11,k=7"), {})[0]


def test_a_mask_that_is_one_too_long_is_caught(monkeypatch):
    set_masks = arm_assembly.Assembly.set_masks

    def too_long(self, masks, counter, left):
        self(f"add x10, {left}, #{int(masks == self.column_masks)}")
        set_masks(self, masks, counter, "x10")

    monkeypatch.setattr(arm_assembly.Assembly, "set_masks", too_long)
    with pytest.raises(tensorize.TensorizeError, match="byte 308 of 308 in the input"):
        run_at(product(), INPUTS, 512)


def test_a_read_before_a_buffer_is_caught(monkeypatch):
    assembly_of = arm_tensorir.assembly_of

    def with_a_stray_read(routine):
        return [
            x
            for line in assembly_of(routine)
            for x in ["ldrb w9, [x0, #-1]"] * (line == "smstart") + [line]
        ]

    monkeypatch.setattr(arm_tensorir, "assembly_of", with_a_stray_read)
    with pytest.raises(tensorize.TensorizeError, match="byte -1 of 364 in the input"):
        run_at(product(), INPUTS, 512, guard_before=True)


def test_neon_in_streaming_mode_is_caught(monkeypatch):
    assembly_of = arm_tensorir.assembly_of

    def with_neon(routine):
        return [
            x
            for line in assembly_of(routine)
            for x in ["movi v0.4s, #0"] * (line == "smstop") + [line]
        ]

    monkeypatch.setattr(arm_tensorir, "assembly_of", with_neon)
    with pytest.raises(tensorize.TensorizeError, match="an illegal instruction"):
        run_at(product(), INPUTS, 512)


def test_a_feature_that_an_artifact_does_not_declare_is_caught():
    program = prepare("mk,kn->mn", "aarch64:neoverse-n1", sizes="m=13,n=11,k=7", dtype="int8")
    artifact, _ = build(program, {})
    plan = dataclasses.replace(artifact.plan, facts=artifact.plan.facts | {"features": ["neon"]})
    inputs = {name: x.astype("int8") for name, x in INPUTS.items()}
    with pytest.raises(tensorize.TensorizeError, match="an illegal instruction"):
        run_at(dataclasses.replace(artifact, plan=plan), inputs, 512)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "was not found"),
        ("exit 1", "does not start"),
        ("echo qemu-aarch64 version 7.2.22", "is QEMU 7.2.22"),
        ('[ "$1" = --version ] && echo version 10.2.2', "cannot run SME code"),
        ('[ "$1" = --version ] && echo version 10.2.2 || echo 256 1 2 3 4', "gives a wrong answer"),
    ],
)
def test_a_missing_or_faulty_qemu_is_told_of(script, cause, tmp_path, monkeypatch):
    if script:
        (tmp_path / "my-qemu").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "my-qemu").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(qemu_tools, "QEMU_NAMES", ("my-qemu",))
    message = " ".join(refusal("run", STORED, "--vector-bits", 256, status=3).split())
    assert cause in message and REMEDY in message
    (family,) = (x for x in run_json("doctor")["families"] if x["family"] == "aarch64")
    assert [x["name"] for x in family["tools"][:2] if not x["found"]] == ["qemu"]


@pytest.mark.parametrize("script", [None, "exit 1", "echo libc.so.6"])
def test_a_missing_or_faulty_cross_compiler_is_told_of(script, tmp_path, monkeypatch):
    if script:
        (tmp_path / "my-gcc").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "my-gcc").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(host, "architecture", lambda: "x86_64")
    monkeypatch.setattr(qemu_tools, "CROSS_COMPILER", "my-gcc")
    workload = ("mk,kn->mn", "--size", "m=8,n=8,k=8", "--target", "aarch64:sme")
    assert REMEDY in " ".join(refusal("compile", *workload, "-o", tmp_path / "m", status=3).split())
    assert run_json("check", *workload)["targets"][0]["coverage"] == 1


def test_only_tvms_own_functions_need_its_runtime(monkeypatch):
    x = floats(3, 9)
    model = relax_model(lambda _, x: relax.op.sort(x), {"x": x})
    sort, _ = build(prepare(model, "aarch64:neon"), {})
    np.testing.assert_array_equal(run_at(sort, {"x": x}, 128)["out"], np.sort(x))

    monkeypatch.setitem(qemu_tools.TVM_LIBRARIES, "apache-tvm", ["tvm/lib/absent.so"])
    with pytest.raises(MissingToolError, match=f"TVM's runtime.*{REMEDY}"):
        run_at(sort, {"x": x}, 128)
    np.testing.assert_allclose(
        run_at(product(), INPUTS, 128)["out"], np.dot(*INPUTS.values()), 1e-4
    )


def test_installing_again_fetches_nothing():
    assert run_json("doctor", "--install", "aarch64")["installed"] == []
