"""The manual's examples. Blocks marked `sh` or `python` are run, and other commands are parsed."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import typer
from support.command_line import run
from support.onnx_graphs import model, node

from tensorize.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = {x.name: x for x in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
ALWAYS_RUN = ("first-steps.md", "python.md", "ptx.md")


def blocks(name):
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[name].read_text(), re.M | re.S)


def commands(text):
    """Those of tensorize, as they would be typed, each with the variables set before it."""
    for line in text.replace("\\\n", " ").splitlines():
        found = re.match(r"(?:\$ )?((?:\w+=(?:\"[^\"]*\"|\S+) )*)tensorize (.*)", line)
        if found and not re.search(r"\[--|\.\.\.$", found[2]):
            yield shlex.split(found[1]), shlex.split(found[2], comments=True)


def leaves(command, path=()):
    for name, inner in getattr(command, "commands", {}).items():
        yield from leaves(inner, (*path, name))
    if not hasattr(command, "commands"):
        yield path, command


@pytest.mark.parametrize("name", PAGES)
def test_every_command_parses_and_every_link_leads_somewhere(name):
    known = dict(leaves(typer.main.get_command(app)))
    for _, words in (x for _, text in blocks(name) for x in commands(text)):
        (path,) = (path for path in known if tuple(words[: len(path)]) == path)
        known[path].make_context(path[-1], words[len(path) :])
    prose = re.sub(r"^```.*?^```", "", PAGES[name].read_text(), flags=re.M | re.S)
    for file, heading in re.findall(r"\]\(([^)#:]*)#?([^)/]*)\)", prose):
        page = PAGES[name].parent / file if file else PAGES[name]
        assert page.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]


def test_every_flag_and_page_is_in_the_manual():
    manual = "".join(path.read_text() for path in PAGES.values())
    for path, command in leaves(typer.main.get_command(app)):
        for option in command.params:
            flags = [flag for flag in option.opts if flag.startswith("-")]
            assert not flags or any(flag in manual for flag in flags), (path, flags)
    readme = PAGES["README.md"].read_text()
    unlisted = [x for x, path in PAGES.items() if f"({path.relative_to(ROOT)})" not in readme]
    assert unlisted == ["README.md"]


def test_every_page_that_the_source_names_exists():
    texts = (path.read_text() for path in ROOT.glob("tensorize/**/*.py"))
    named = {name for text in texts for name in re.findall(r"docs/([\w-]+\.md)", text)}
    assert named and named <= set(PAGES)


def test_the_table_of_passes_is_that_of_the_list():
    script = runpy.run_path(str(ROOT / "scripts" / "pass_table.py"))
    page = PAGES["architecture.md"].read_text()
    assert page == script["with_table"](page), "Run `python scripts/pass_table.py`."


def test_the_sample_report_is_what_check_prints(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORIZE_DB", str(tmp_path / "default.db"))
    (sample,) = (text for kind, text in blocks("check.md") if kind == "console")
    ((_, words),) = commands(sample.partition("\n")[0])
    assert run(*words).stdout == sample.partition("\n")[2]


def runnable(name):
    return [(kind, text) for kind, text in blocks(name) if kind in ("sh", "python")]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ALWAYS_RUN else pytest.mark.slow)
        for name in PAGES
        if runnable(name)
    ],
)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORIZE_DB", str(tmp_path / "default.db"))
    nodes = [node("MatMul", "x w", "y"), node("Relu", "y", "Y")]
    weight = np.random.default_rng(0).normal(size=(64, 48)).astype("float32")
    onnx.save(model(nodes, {"x": ["batch_size", 64]}, {"w": weight}), "model.onnx")
    np.savez("in.npz", x=np.ones((3, 64), "float32"))
    script = ""
    for kind, text in runnable(name):
        text = re.sub(r"(--|, )time([ =])\d+", r"\1trials\g<2>2", text)  # or it would take minutes
        if kind == "python":
            script += text  # a block may go on from those before it
            continue
        for variables, words in commands(text):
            with monkeypatch.context() as patch:
                for variable in variables:
                    patch.setenv(*variable.split("=", 1))
                outcome = run(*words)
            assert outcome.status == 0, (words, outcome)
    if script:
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
