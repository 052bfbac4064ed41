"""Pack, run and import. The GPU is a mock, whose clock counts blocks: no time here is real."""

import base64
import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.bundle_runs import start
from support.command_line import refusal, run_json
from support.quantised_models import Weights, product

import tensorize
from tensorize.bundle import data, models, pack, suite
from tensorize.bundle.format import Bundle
from tensorize.bundle.results import read_results, recordings_in, wrongly_emulated
from tensorize.compiler.passes import prepare
from tensorize.frontend.load import load_workload
from tensorize.graph.policy import Policy
from tensorize.search.records.database import Database
from tensorize.targets.parse import parse_target

TARGET = ("--target", "cuda:sm_80")
PRODUCT = ("bmk,bkn->bmn", "--size", "b=2,m=70,n=40,k=48", "--dtype", "float16", *TARGET)
CANDIDATES = 4


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    path = tmp_path_factory.mktemp("packed") / "product.pyz"
    said = run_json("bundle", "pack", *PRODUCT, "--candidates", CANDIDATES, "-o", path)
    assert (said["cases"], said["candidates"]) == (1, CANDIDATES)
    return path


def edited(path, folder, change):
    """A copy of a bundle, with `change` applied to its manifest."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(folder / "edited.pyz", "w") as new:
        manifest = json.loads(old.read("manifest.json"))
        change(manifest)
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "manifest.json" else old.read(name))
    return folder / "edited.pyz"


def variants(folder):
    return read_results(folder / "results.json")["cases"][0]["variants"]


def test_under_emulation_all_is_checked_and_no_time_is_recorded(packed, tmp_path):
    assert "5 passed, 0 failed" in start(sys.executable, packed, tmp_path, "--emulate")
    assert "seconds" not in (tmp_path / "results.json").read_text()
    said = run_json("bundle", "import", tmp_path / "results.json", "--db", tmp_path / "t.db")
    assert (said["ok"], said["evidence"], said["records"]) == (True, "emulated", 0)
    assert not (tmp_path / "t.db").exists()


def test_measurements_reach_compile_and_the_next_round(packed, on_gpu, tmp_path):
    assert "x cuBLAS" in on_gpu(packed)
    bundle, db = Bundle(packed).manifest, tmp_path / "t.db"
    importing = ("bundle", "import", tmp_path / "results.json", "--db", db)
    assert [run_json(*importing)["records"] for _ in range(2)] == [CANDIDATES, 0]
    blocks = [kernel["grid"][0] for kernel in bundle["code"][0]["facts"]["kernels"].values()]
    records = Database(db).records("cuda:sm_80")
    assert [x.seconds * 1e3 for x in records] == pytest.approx(blocks[1:])
    assert [x.default_seconds * 1e3 for x in records] == pytest.approx(blocks[:1] * CANDIDATES)
    peer = read_results(tmp_path / "results.json")["cases"][0]["cublas"]
    assert peer["seconds"] == pytest.approx(3e-3)

    assert min(blocks) < blocks[0]
    run_json("compile", *PRODUCT, "--db", db, "-o", tmp_path / "m.tzm")
    (kernel,) = tensorize.load(tmp_path / "m.tzm")._artifact.plan.facts["kernels"].values()
    assert kernel["grid"][0] == min(blocks)

    run_json("bundle", "pack", *PRODUCT, "--candidates", 2, "--db", db, "-o", tmp_path / "2.pyz")
    _, best, *new = Bundle(tmp_path / "2.pyz").manifest["cases"][0]["variants"]
    assert best["config"] == min(records, key=lambda x: x.seconds).config
    assert len(new) == 2 and not any(x["config"] == y.config for x in new for y in records)


def test_estimates_choose_the_candidates_and_are_ranked_against_the_times(on_gpu, tmp_path):
    db, path = tmp_path / "t.db", tmp_path / "b.pyz"
    run_json("tune", *PRODUCT, "--runner", "estimate", "--trials", 5, "--db", db)
    estimates = sorted(Database(db).records(), key=lambda record: record.ratio)
    run_json("bundle", "pack", *PRODUCT, "--candidates", 4, "--db", db, "-o", path)
    default, *candidates = Bundle(path).manifest["cases"][0]["variants"]
    assert [x["config"] for x in candidates] == [x.config for x in estimates[:4]]
    assert [x["estimate"] / default["estimate"] for x in candidates] == pytest.approx(
        [x.ratio for x in estimates[:4]], abs=1e-3
    )
    on_gpu(path)
    results = read_results(tmp_path / "results.json")
    for sign in (1, -1):
        for variant in results["cases"][0]["variants"]:
            variant["seconds"] = variant["estimate"] ** sign
            variant["default_seconds"] = 1.0
        (tmp_path / "r.json").write_text(json.dumps(results))
        said = run_json("bundle", "import", tmp_path / "r.json", "--db", tmp_path / f"{sign}.db")
        assert said["estimate_correlation"] == pytest.approx(sign)


def test_wrong_and_faulty_candidates_are_failures_and_the_rest_go_on(packed, on_gpu, tmp_path):
    def spoil(manifest):
        first, second, *_ = (x["steps"][0] for x in manifest["cases"][0]["variants"][1:])
        manifest["code"][0]["facts"]["kernels"][first[0]]["grid"][0] -= 1
        second[1][-1] = ["arena", 0, 0]

    said = on_gpu(edited(packed, tmp_path, spoil), status=1)
    assert "wrong result" in said and re.search("kernel case0_2.*CUDA_ERROR_ILLEGAL_ADDRESS", said)
    assert [x["ok"] for x in variants(tmp_path)] == [True, False, False, True, True]
    db = tmp_path / "t.db"
    assert (
        len(
            run_json("bundle", "import", tmp_path / "results.json", "--db", db, status=1)[
                "failures"
            ]
        )
        == 2
    )
    assert [x.seconds is None for x in Database(db).records()] == [True, True, False, False]


def test_a_hung_kernel_is_named_and_the_rest_go_on(packed, on_gpu, tmp_path):
    said = on_gpu(packed, "--patience", "2", hangs="case0_2", status=1)
    assert re.search("FAILED .*the kernel case0_2.*hung", said)
    assert [x["ok"] for x in variants(tmp_path)] == [True, True, False, True, True]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_leaves_no_worker_and_goes_on_later(packed, on_gpu, tmp_path, stop):
    on_gpu(packed, "--check-only", "-o", "checked.json")
    command = [sys.executable, packed, "--patience", "3600"]
    settings = {"env": os.environ | {"MOCK_HANGS": "case0_3"}, "cwd": tmp_path, "text": True}
    with subprocess.Popen(command, stderr=subprocess.PIPE, **settings) as runner:
        hanging = next(filter(None, (re.search(r"(\d+) hangs", x) for x in runner.stderr)))
        worker = os.pidfd_open(int(hanging[1]))
        try:
            assert "another run is writing" in on_gpu(packed, status=2)
            runner.send_signal(stop)
            assert select.select([worker], [], [], 60)[0], "the worker lives on"
        finally:
            runner.kill()
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(worker, signal.SIGKILL)
            os.close(worker)
    path, db = tmp_path / "results.json", tmp_path / "t.db"
    kept, before = path.read_text(), variants(tmp_path)
    assert run_json("bundle", "import", path, "--db", db)["records"] == 2
    other = edited(packed, tmp_path, lambda manifest: manifest["cases"][0].update(macs=1))
    assert "another bundle" in on_gpu(other, status=2)
    assert "another device" in on_gpu(packed, capability=90, status=2)
    assert path.read_text() == kept

    said = on_gpu(packed, capability=80)
    assert "5 passed, 0 failed" in said and "[1]" not in said and "[3]: ok" in said
    assert variants(tmp_path)[1:3] == before[1:3]
    assert run_json("bundle", "import", path, "--db", db)["records"] == CANDIDATES - 2
    assert "is complete" in on_gpu(packed, status=2)


@pytest.mark.parametrize("text", ["notes", "[1]", '{"bundle": 1}', "[" * 100_000], ids=len)
def test_another_file_is_never_written_over(packed, tmp_path, text):
    (tmp_path / "results.json").write_text(text)
    assert "results.json exists" in start(sys.executable, packed, tmp_path, status=2)
    assert (tmp_path / "results.json").read_text() == text


def test_a_wrong_default_gives_no_times(packed, on_gpu, tmp_path):
    def spoil(manifest):
        manifest["code"][0]["facts"]["kernels"]["case0_0"]["grid"][0] -= 1

    on_gpu(edited(packed, tmp_path, spoil), status=1)
    assert "seconds" not in (tmp_path / "results.json").read_text()


def test_times_from_another_chip_are_not_stored(packed, on_gpu, tmp_path):
    on_gpu(packed, capability=90)
    assert all("seconds" in variant for variant in variants(tmp_path))
    assert run_json("bundle", "import", tmp_path / "results.json")["records"] == 0


def test_the_runner_names_what_stops_it(packed, on_gpu, bare_python, tmp_path):
    assert "--emulate needs tensorize" in start(
        bare_python, packed, tmp_path, "--emulate", status=3
    )
    assert "no GPU to use" in on_gpu(packed, gpus=0, status=3)
    assert "CUDA_ERROR_SYSTEM_NOT_READY" in on_gpu(packed, init_error=802, status=3)
    assert "--target cuda:sm_75" in on_gpu(packed, gpus=1, init_error=0, capability=75, status=2)
    assert "No case is named x*" in on_gpu(packed, "--only", "x*", capability=80, status=2)
    assert "Cannot write" in on_gpu(packed, "-o", "absent/results.json", status=2)
    content = bytearray(packed.read_bytes())
    content[1000] ^= 0xFF
    (tmp_path / "damaged.pyz").write_bytes(content)
    assert "is damaged" in start(bare_python, tmp_path / "damaged.pyz", tmp_path, status=2)
    on_gpu(packed, "--check-only")
    kept = (tmp_path / "results.json").read_text()
    assert "results.json exists" in on_gpu(packed, status=2)
    assert (tmp_path / "results.json").read_text() == kept and "seconds" not in kept


def test_import_refuses_what_is_not_results(packed, on_gpu, tmp_path):
    on_gpu(packed)
    good, path, db = (tmp_path / "results.json").read_text(), tmp_path / "r.json", tmp_path / "t.db"
    assert "Cannot read" in refusal("bundle", "import", path)
    assert "not results" in refusal("bundle", "import", packed)
    for text, message in [
        ("", "damaged"),
        (good[:-40], "damaged"),
        ("[1]", "does not hold"),
        (good.replace('"version": 1,', '"version": 2,'), "Upgrade tensorize"),
        (good.replace('"features"', '"other"'), "damaged"),
        (re.sub(r'("default_seconds": [^,]*, "seconds": )', r"\1-", good), "positive time"),
    ]:
        path.write_text(text)
        assert message in refusal("bundle", "import", path, "--db", db)
    assert not db.exists()


@pytest.mark.parametrize(
    "arguments, message",
    [
        (TARGET, "either a WORKLOAD"),
        (("minilm", "--all", *TARGET), "either a WORKLOAD"),
        (("--all", "--precision", "bf16", *TARGET), "its own shapes"),
        (("minilm", "--target", "x86:avx2"), "for GPUs"),
        (("ij->ji", "--size", "i=4,j=4", *TARGET), "no contraction"),
    ],
)
def test_pack_refuses_and_leaves_the_old_file(tmp_path, arguments, message):
    (tmp_path / "old").write_text("old")
    assert message in refusal("bundle", "pack", *arguments, "-o", tmp_path / "old")
    assert (tmp_path / "old").read_text() == "old"


def test_large_tensors_take_little_room(tmp_path):
    with pack._writing(tmp_path / "b.pyz", parse_target("cuda:sm_80")) as writer:
        blob = writer.blob(data.repeating(data.SMALL_INTEGERS.astype("float32"), 1 << 21, 0))
    with zipfile.ZipFile(tmp_path / "b.pyz") as archive:
        assert archive.getinfo(f"blobs/{blob}").compress_size < 70_000


def small_network():
    """A padded, strided convolution and a product, with epilogues, and one large weight."""
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        net (float[1, 24, 13, 13] x) => (float[1, 40, 7, 9] y) {
            c = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w, b)
            r = Relu(c)
            p = MatMul(r, v)
            y = Tanh(p)
        }""")
    random = np.random.default_rng(0)
    for name, shape in {"w": (40, 24, 3, 3), "b": (40,), "v": (7, 9)}.items():
        values = random.standard_normal(shape, "float32") / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_models_fused_kernels_agree_with_their_reference(tmp_path, precision):
    policy = Policy(precision, instruction="mma")
    pack.pack(small_network(), tmp_path / "b.pyz", "cuda:sm_80", candidates=2, policy=policy)
    assert "4 passed, 0 failed" in start(sys.executable, tmp_path / "b.pyz", tmp_path, "--emulate")


def test_a_kernel_that_reads_codes_agrees_with_its_reference(tmp_path):
    weights = Weights("int4", 256, 256)
    weights.scales *= np.float32(0.123)  # so that the kernel has to round
    proto, path = product(weights, 16)[0], tmp_path / "b.pyz"
    pack.pack(proto, path, "cuda:sm_90", candidates=1, policy=Policy("bf16"))
    assert "2 passed, 0 failed" in start(sys.executable, path, tmp_path, "--emulate")


def test_recordings_and_a_whole_model_on_the_gpu(on_gpu, tmp_path):
    target = parse_target("cuda:sm_89")
    with pack._writing(tmp_path / "b.pyz", target) as writer:
        suite.add_recordings(writer, target)
        program = prepare(load_workload(small_network()), target, Policy("fp16"))
        models.add_model(writer, "model/small", program, {})
    count = len(target.chip.instructions)
    assert f"{count + 1} passed, 0 failed" in on_gpu(tmp_path / "b.pyz", capability=89)
    results = read_results(tmp_path / "results.json")
    assert set(recordings_in(results)) == {x.name for x in target.chip.instructions}
    assert run_json("bundle", "import", tmp_path / "results.json")["ok"]

    recording = results["cases"][0]["variants"][0]["recording"]
    swapped = np.frombuffer(base64.b64decode(recording[-1]), "uint32").reshape(-1, 2)[:, ::-1]
    recording[-1] = base64.b64encode(swapped.tobytes()).decode()
    (tmp_path / "results.json").write_text(json.dumps(results))
    said = run_json("bundle", "import", tmp_path / "results.json", status=1)
    assert said["failures"] == [f"the emulator's {results['cases'][0]['instruction']}"]


def test_the_emulator_gives_what_real_gpus_were_recorded_to():
    kept = sorted((Path(__file__).parents[2] / "logs").glob("gpu-*.json"))
    if not kept:
        pytest.skip("no GPU's results are in logs/ yet")
    for path in kept:
        assert wrongly_emulated(read_results(path)) == []


@pytest.mark.slow
def test_everything_with_200_candidates_is_small_and_passes_under_emulation(tmp_path):
    said = run_json("bundle", "pack", "--all", *TARGET, "-o", tmp_path / "all.pyz")
    assert said["candidates"] == 200 and said["bytes"] < 32e6
    only = ("--only", "instruction/*", "--only", "model/minilm", "--only", "gemm20/m17*")
    only += ("--only", "programs/beamformer", "--only", "attention/[a-z]*")
    names = [case["name"] for case in Bundle(tmp_path / "all.pyz").manifest["cases"]]
    assert sum(name.startswith("programs/") for name in names) == 30
    assert " 0 failed." in start(sys.executable, tmp_path / "all.pyz", tmp_path, "--emulate", *only)


def test_a_run_stops_between_cases_when_its_minutes_are_up_and_the_next_goes_on(on_gpu, tmp_path):
    chain = "ij,jk,kl->il", "--size", "i=32,j=48,k=40,l=64", "--dtype", "float16"
    path = tmp_path / "two.pyz"
    run_json("bundle", "pack", *chain, "--target", "a100", "--candidates", 0, "-o", path)
    said = on_gpu(path, "--minutes", "1e-9")
    assert "1 passed, 0 failed, 1 not run" in said and "The time is up" in said
    assert "2 passed, 0 failed." in on_gpu(path, "--minutes", "1e-9")
    assert "more than 0 minutes" in on_gpu(path, "--minutes", "0", status=2)
