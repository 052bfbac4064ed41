"""Modules, exported programs and .pt2 files."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.command_line import refusal, run_json
from torch import nn
from torch.export import Dim, export

import tensorize
from tensorize.frontend.torch.arrays import as_array


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 32), nn.LayerNorm(32)
        self.layers = nn.ModuleList(nn.Linear(32, n) for n in (96, 32))

    def forward(self, input, mask, scale=2):
        x = self.norm(self.table(input))
        q, k, v = self.layers[0](x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        hidden = self.layers[1](heads.transpose(1, 2).flatten(2))
        return {"hidden": hidden * scale, "pooled": hidden.mean(1), "nothing": None}


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def example(batch, length):
    ids = torch.randint(50, (batch, length), generator=torch.Generator().manual_seed(length))
    return {"input": ids, "mask": ids % 4 != 1}


def assert_as_eager(model, module, **inputs):
    with torch.no_grad():
        wanted = [x for x in torch.utils._pytree.tree_leaves(module(**inputs)) if x is not None]
    for got, expected in zip(model.run(inputs).values(), wanted, strict=True):
        np.testing.assert_allclose(got, as_array(expected), rtol=1e-4, atol=1e-5, strict=True)


@pytest.fixture(scope="module")
def block():
    return Block().eval()


@pytest.fixture(scope="module")
def program(block):
    sizes = {0: Dim("batch"), 1: Dim("length", max=64)}
    return export(block, tuple(example(2, 9).values()), dynamic_shapes=(sizes, sizes))


@pytest.fixture(scope="module")
def saved(program, tmp_path_factory):
    torch.export.save(program, path := tmp_path_factory.mktemp("saved") / "my block.pt2")
    return path


def test_a_module_keeps_its_names_and_its_constant_arguments(block):
    model = tensorize.compile(block, example_inputs=example(2, 9) | {"scale": 3})
    assert [x.name for x in (*model.inputs, *model.outputs)] == [
        "input",
        "mask",
        "hidden",
        "pooled",
    ]
    assert_as_eager(model, lambda **given: block(**given, scale=3), **example(2, 9))
    for wrong in (50, -1):
        with pytest.raises(
            tensorize.TensorizeError, match=r"table \(test_programs.py:\d+\).*index"
        ):
            model.run(example(2, 9) | {"input": torch.full((2, 9), wrong)})


def test_its_sizes_vary_as_far_as_it_was_exported_for(block, program):
    model = tensorize.compile(program)
    for sizes in (1, 1), (3, 64), (1, 17):
        assert_as_eager(model, block, **example(*sizes))
    with pytest.raises(tensorize.TensorizeError, match=r"input\[1\] 65.* to 64"):
        model.run(example(1, 65))
    with pytest.raises(tensorize.TensorizeError, match="exported for 1 to 64"):
        tensorize.compile(program, shapes={"input": (1, 65)})


def test_check_names_modules_and_lines_and_finds_attention(program):
    report = tensorize.check(program, "a100", precision="fp16", keep_precision="layers.1")
    first, scores, _, last = report.blocks
    assert (first.status, last.status != "matched", bool(scores.fused_with)) == (
        "matched",
        True,
        True,
    )
    name, line = re.fullmatch(r"(.*) \(test_programs.py:(\d+)\)", first.source).groups()
    with open(__file__) as file:
        assert name == "layers.0" and "self.layers[0](x)" in file.readlines()[int(line) - 1]


def test_every_command_takes_a_file(block, saved, tmp_path):
    fixed, db = ["--shape", "input=2x16"], ["--db", tmp_path / "t.db"]
    assert run_json("check", saved)["targets"][0]["coverage_by_unit"]["vector"] == 1
    assert run_json("verify", saved, *fixed)["reference"] == "torch"
    assert run_json("tune", saved, *fixed, *db, "--trials", "2")["trials"] == 2
    run_json("compile", saved, *fixed, *db, "-o", tmp_path / "m.tzm")
    assert_as_eager(tensorize.load(tmp_path / "m.tzm"), block, **example(2, 16))
    timed = run_json("bench", saved, *fixed, "--against", "torch")["results"]
    assert [x["engine"] for x in timed] == ["tensorize", "torch"]
    assert "ONNX models" in refusal("bench", saved, "--against", "onnxruntime")


@pytest.mark.slow
def test_beside_inductor_and_tuned_from_a_module(block, saved, tmp_path):
    timed = run_json("bench", saved, "--shape", "input=2x16", "--against", "inductor")["results"]
    assert timed[1]["engine"] == "inductor"
    tuned = tensorize.tune(block, example_inputs=example(2, 16), db=tmp_path / "t.db", trials=2)
    assert tuned.trials == 2


def test_a_file_that_is_no_program(saved, tmp_path):
    (cut := tmp_path / "cut.pt2").write_bytes(saved.read_bytes()[:5000])
    torch.save(Block().state_dict(), weights := tmp_path / "weights.pt2")
    for path in cut, weights:
        assert "torch.export.save" in refusal("check", path)


def test_pytorch_is_optional(saved):
    code = "import sys; sys.modules['torch'] = None; from tensorize.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "check", saved], capture_output=True)
    assert done.returncode == 3 and b"pip install torch" in done.stderr


def test_convolutions_in_either_order_of_memory():
    layers = [nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.Hardswish(), nn.MaxPool2d(2)]
    layers += [nn.Upsample(scale_factor=2), nn.Conv2d(16, 16, 3, groups=16), nn.GroupNorm(4, 16)]
    module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5))
    module(x := torch.randn(2, 3, 33, 40))
    module = module.eval().to(memory_format=torch.channels_last)
    assert_as_eager(tensorize.compile(module, example_inputs=x), module, input=x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cond(x.sum() > 0, lambda x: x.cos() + 1, lambda x: x * x.shape[0], (x,)),
        lambda x: torch.cat([x, x[1:]]).reshape(-1, 2)[::2] / x.shape[0],
        lambda x: (x.flatten()[torch.nonzero(x.flatten() > 0)[:, 0]].sum(), x),
        lambda x: nn.functional.pad(x.mul_(2), (0, x.shape[0])).tril(),
        nn.TransformerEncoderLayer(4, 2, 8).eval(),
    ],
    ids=["branch", "formulas", "count", "pad", "encoder"],
)
def test_with_a_size_that_varies(function):
    sizes = ({0: Dim.DYNAMIC},)
    model = tensorize.compile(export(Of(function), (torch.randn(6, 4),), dynamic_shapes=sizes))
    for x in torch.rand(3, 4), -torch.rand(11, 4):
        assert_as_eager(model, lambda x: function(x.clone()), x=x)


def test_a_recurrent_layer():
    module, x = nn.LSTM(8, 16, bidirectional=True).eval(), torch.randn(3, 2, 8)
    assert_as_eager(tensorize.compile(module, example_inputs=x), module, input=x)


@pytest.mark.parametrize("is_stored", [False, True])
def test_sizes_for_which_forward_takes_another_way_are_refused(is_stored, tmp_path):
    module = Of(lambda x: x + 1 if x.shape[0] % 4 == 0 else x - 1)
    program = export(module, (torch.ones(8),), dynamic_shapes=({0: Dim.AUTO},))
    torch.export.save(program, tmp_path / "m.pt2")
    model = tensorize.compile(tmp_path / "m.pt2" if is_stored else program)
    assert_as_eager(model, module, x=torch.ones(12))
    with pytest.raises(tensorize.TensorizeError, match=r"x\[0\]"):
        model.run({"x": torch.ones(10)})


def test_a_dimension_that_follows_from_another():
    module = Of(lambda x: x.reshape(-1, 2).sum(1))
    program = export(module, (torch.ones(8),), dynamic_shapes=({0: 2 * Dim("pairs")},))
    assert_as_eager(tensorize.compile(program), module, x=torch.arange(14.0))
    assert tensorize.compile(program, shapes={"x": (6,)}).outputs[0].shape == (3,)


def test_check_lists_what_would_run_in_pytorch():
    module = nn.Sequential(nn.Linear(8, 8), Of(torch.lgamma), nn.Linear(8, 8))
    report = tensorize.check(module, example_inputs=torch.ones(4, 8))
    assert len(report.blocks) == 2 and "aten.lgamma" in str(report)
    assert "runs it in PyTorch" in report.not_imported[0].reason


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (nn.Linear(4, 4), {}, "Add example_inputs"),
        ("mk,kn->mn", {"example_inputs": ()}, "is for a PyTorch module"),
        (nn.Linear(3, 4), None, "torch.export cannot trace Linear"),
        (Of(lambda x: x if x.sum() > 0 else -x), None, "torch.compile"),
        (nn.BatchNorm1d(4), None, r"changes its '.*'.*eval\(\)"),
        (nn.Dropout(), None, r"random numbers.*train\(\)"),
        (Of(lambda x: None), None, "returns no tensor"),
        (nn.Identity(), {"example_inputs": torch.ones(2, dtype=torch.cfloat)}, "complex64"),
    ],
)
def test_refusals(module, options, message):
    options = {"example_inputs": torch.ones(2, 4)} if options is None else options
    with pytest.raises(tensorize.TensorizeError, match=message):
        tensorize.compile(module, **options)
