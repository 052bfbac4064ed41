import json
import os
import pty
import re
import subprocess
from pathlib import Path

import onnx
from support.command_line import COMMAND, refusal, run, run_json
from support.onnx_graphs import floats, model, node
from support.reports import HOSTILE, encoder, hostile_model

from tensorize.cli.shell import execute
from tensorize.report.text import visible
from tensorize.targets.parse import FAMILIES

MATMUL = ("ik,kj->ij", "--size=i=64,j=64,k=64")


def test_it_needs_no_tool_and_starts_no_program(tmp_path):
    onnx.save(encoder(), "m.onnx")
    (empty := tmp_path / "empty").mkdir()
    environment = dict.fromkeys(("PATH", "HOME", "XDG_CACHE_HOME"), str(empty))
    # An installed wheel can hold a vendor's compiler, and no PATH hides that.
    script = (
        "import sys; from tensorize.cli import main\n"
        "starts = ('subprocess.Popen', 'os.exec', 'os.posix_spawn', 'os.system')\n"
        "sys.addaudithook(lambda event, _: event in starts and print('started', _))\n"
        "main()"
    )
    targets = [f"{name}:{chip}" for name, family in FAMILIES.items() for chip in family.chips]
    arguments = ["check", "m.onnx", "--precision=bf16", "--html=m.html", "--json"]
    done = subprocess.run(
        [COMMAND[0], "-c", script, *arguments, *(f"--target={x}" for x in targets)],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert [x["target"] for x in json.loads(done.stdout)["targets"]] == targets
    assert Path("m.html").exists() and not list(empty.iterdir())


def test_names_cannot_steer_the_terminal(tmp_path):
    path = hostile_model(tmp_path)
    for targets in ["--target=sm_80"], ["--target=sm_80", "--target=avx2"]:
        text = run("check", path, *targets).stdout
        assert text.replace("\n", "").isprintable() and "\nFix: rm" not in text
        assert f"product{visible(HOSTILE)}".replace(" ", "") in "".join(text.split())
    outcome = run("check", path, "--json")
    assert outcome.stdout.replace("\n", "").isprintable()
    assert json.loads(outcome.stdout)["targets"][0]["blocks"][0]["source"] == f"product{HOSTILE}"


def test_nor_can_they_in_errors_or_in_other_commands(tmp_path):
    proto = model([node("MatMul", "X W", name=HOSTILE)], {"X": (4, 8)}, {"W": floats(8, 8)})
    proto.graph.input[0].name = proto.graph.node[0].input[0] = HOSTILE
    onnx.save(proto, "m.onnx")
    for text in (
        refusal("check", "m.onnx", "--keep-precision=other"),
        refusal("check", "m.onnx", "--shape=other=1"),
        refusal("compile", hostile_model(tmp_path), "-o", "m.tzm"),
        run("compile", "m.onnx", "-o", "m.tzm").stdout,
    ):
        assert "\\x1b[2J" in text and text.replace("\n", "").isprintable()


def test_a_terminal_gets_colour_unless_it_is_unwanted(monkeypatch):
    def on_terminal():
        ours, theirs = pty.openpty()
        with open(theirs, "w") as terminal, open(ours, "rb", buffering=0) as screen:
            assert execute(["check", *MATMUL], terminal) == 0
            terminal.flush()
            return screen.read(4096)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert on_terminal().startswith(b"\x1b[1m") and "\x1b" not in run("check", *MATMUL).stdout
    monkeypatch.setenv("NO_COLOR", "1")
    assert b"\x1b" not in on_terminal()


def test_fail_under_forgives_what_would_not_gain_and_still_writes_the_page():
    onnx.save(encoder(), "m.onnx")
    command = ("check", "m.onnx", "--target=sm_80", "--fail-under=1", "--html=m.html")
    assert run(*command).status == 1 and os.path.getsize("m.html")
    (report,) = run_json(*command, "--precision=fp16")["targets"]
    assert report["coverage"] < 1 and report["blocks"][-1]["status"] == "unprofitable"


def test_the_manual_names_every_key_of_the_json(tmp_path):
    def keys(data):
        if isinstance(data, list):
            return {key for item in data for key in keys(item)}
        return {*data, *keys(list(data.values()))} if isinstance(data, dict) else set()

    (report,) = run_json("check", hostile_model(tmp_path), "--target=sm_80")["targets"]
    manual = (Path(__file__).parents[2] / "docs/commands.md").read_text("utf-8")
    assert keys(report | {"assumed": {}}) <= set(re.findall(r"`(\w+)`", manual))


def test_the_page_goes_nowhere_that_it_should_not():
    onnx.save(encoder(), "m.onnx")
    assert "also read" in refusal("check", "m.onnx", "--html=m.onnx")
    assert "Cannot write" in refusal("check", "m.onnx", "--html=absent/m.html")
    Path("old.html").write_text("old")
    refusal("check", "m.onnx", "--html=old.html", "--target=none")
    assert Path("old.html").read_text() == "old"
