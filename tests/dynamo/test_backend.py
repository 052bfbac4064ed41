"""torch.compile(module, backend="tensorize")."""

import copy
import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tensorize
from tensorize.dynamo import segments

pytestmark = pytest.mark.filterwarnings("error:.* in PyTorch")


@pytest.fixture(autouse=True)
def made(monkeypatch):
    """Weak references to the runners of the segments that were compiled."""
    runners, runner_of = [], segments.runner_of
    monkeypatch.setattr(
        segments,
        "runner_of",
        lambda x: (runners.append(weakref.ref(runner_of(x))), runner_of(x))[1],
    )
    torch._dynamo.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield runners


def fast(module, **settings):
    return torch.compile(module, backend="tensorize", fullgraph=True, **settings)


def layers():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)).eval()


def agrees(compiled, module, *inputs):
    assert_close(compiled(*inputs), module(*inputs), rtol=1e-4, atol=1e-5, check_stride=True)


X = torch.randn(5, 16)


def by_numpy(module):
    module[0].weight.detach().numpy()[3, 3] += 1


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module[0].weight.mul_(1.5),
        lambda module: module[0].weight.data[3, 3].add_(1),
        lambda module: module.load_state_dict(layers().state_dict()),
        lambda module: setattr(module[2].weight, "data", torch.randn(8, 32)),
        by_numpy,
    ],
    ids=["in place", "data", "state", "storage", "numpy"],
)
def test_weights_that_change_give_the_new_result_and_stop_compiling(change, made):
    compiled = fast(module := layers())
    for _ in range(5):
        agrees(compiled, module, X)
        change(module)
    gc.collect()
    assert len(made) == 3 and [bool(x()) for x in made].count(True) == 1


def test_looking_at_weights_is_no_change(made):
    agrees(compiled := fast(module := layers()), module, X)
    for look in torch.Tensor.data_ptr, copy.deepcopy, lambda x: x.detach().numpy().sum():
        look(module[0].weight)
        agrees(compiled, module, X)
    assert len(made) == 1


@pytest.mark.parametrize("source", ["view", "array", "shared", "file"])
def test_weights_in_memory_that_is_not_pytorchs_alone(source, tmp_path, made):
    module, array = layers(), np.ones((32, 16), "float32")
    array.tofile(path := tmp_path / "weights")
    if source == "view":
        array = module[0].weight.detach().numpy()
    elif source == "array":
        module[0].weight.data = torch.from_numpy(array)
    elif source == "shared":
        array = module.share_memory()[0].weight.data
    else:
        module[0].weight.data = torch.from_file(str(path), size=512).view(32, 16)
        array = module[0].weight
    compiled = fast(module)
    for _ in range(2):
        agrees(compiled, module, X)
        array[1, 2] += 3
    assert len(made) == (2 if source == "file" else 1)


def test_graphs_that_share_a_weight_both_see_it_change():
    module = layers()
    first, second = fast(module), fast(lambda x: module[0](x) + 1)
    for _ in range(2):
        agrees(first, module, X)
        agrees(second, lambda x: module[0](x) + 1, X)
        module[0].weight.data.neg_()


def test_modules_of_one_class_keep_their_own_weights_and_free_ours(made):
    modules = [layers() for _ in range(2)]
    for module in modules * 2:
        agrees(fast(module), module, X)
    assert len(made) == 2
    del module, modules[1]
    gc.collect()
    assert [bool(x()) for x in made] == [True, False]


def test_buffers_and_inputs_that_it_changes(made):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.total = nn.BatchNorm1d(16), nn.Buffer(torch.zeros(16))

        def forward(self, x):
            x[1:3] += self.total
            self.total.add_(x.sum(0))
            return self.norm(x), x[0]

    module = Counting()
    compiled, theirs, ours = fast(own := copy.deepcopy(module)), X.clone(), X.clone()
    for _ in range(3):
        assert_close(results := compiled(ours), module(theirs))
        assert_close((ours, own.state_dict()), (theirs, module.state_dict()))
    assert results[1].data_ptr() == ours.data_ptr() and len(made) == 1


@pytest.mark.parametrize(
    "x",
    [torch.randn(16, 5).T, torch.randn(11, 40)[1::2, 3:35:2], torch.randn(16).expand(5, 16)],
    ids=["transposed", "sliced", "repeated"],
)
def test_any_strides_with_no_copy(x):
    agrees(compiled := fast(module := layers()), module, x)
    with torch.profiler.profile() as profile:
        compiled(x)
    assert not {"aten::copy_", "aten::addmm"} & {event.name for event in profile.events()}


def test_results_are_laid_out_as_in_eager():
    layer = nn.Conv2d(8, 8, 3)

    def function(x):
        y = layer(x)
        return y, y.transpose(1, 2)[1:], (y + 1).flatten(2), x

    agrees(fast(function), function, torch.randn(2, 8, 9, 9).to(memory_format=torch.channels_last))


def test_sizes_that_vary_are_compiled_once(made):
    module = layers()

    def function(x, count):
        rows = x.shape[0] // 2
        return module(x[:rows] * count).reshape(-1) / rows, torch.arange(count)

    compiled = fast(function, dynamic=True)
    for rows, count in (6, 3), (41, 7), (9, 2):
        agrees(compiled, function, torch.randn(rows, 16), count)
    assert len(made) == 1


def test_numbers_that_vary(made):
    def function(x, start, rate):
        return (x[:, start:] * (rate / 3)).T.contiguous()

    compiled = fast(function, dynamic=True)
    for start, rate in (-3, 0.5), (-9, 1.5):
        agrees(compiled, function, X, start, rate)
    assert len(made) == 1


def test_what_we_lack_runs_in_pytorch_between_our_segments(made):
    module = layers()

    def function(x):
        y = module[0](x)
        noise = torch.rand_like(y) + torch.fft.fft(y.T).real.T
        return module[2](nn.functional.avg_pool2d(noise[None], 1, divisor_override=2)[0] + y)

    results = []
    for each in function, fast(function):
        torch.manual_seed(1)
        results.append(each(X))
    assert_close(*results)
    assert len(made) == 3


def test_gradients_are_right():
    module = layers()
    compiled, gradients = fast(module), []
    with torch.enable_grad(), pytest.warns(UserWarning, match=r"torch\.no_grad"):
        for each in module, compiled:
            x = X.clone().requires_grad_()
            gradients.append(torch.autograd.grad(each(x).square().sum(), [x, *module.parameters()]))
    assert_close(*gradients)
    with torch.inference_mode():
        agrees(compiled, module, X)


def test_autocast():
    compiled = fast(module := layers())
    with torch.autocast("cpu"):
        assert_close(compiled(X), module(X), rtol=2e-2, atol=1e-2)
        assert compiled(X).dtype == torch.bfloat16
    agrees(compiled, module, X)


def test_an_index_out_of_range_is_pytorchs_error():
    compiled = fast(table := nn.Embedding(5, 8))
    agrees(compiled, table, torch.tensor([4, 0]))
    for wrong in (5, -1):
        with pytest.raises(IndexError):
            compiled(torch.tensor([wrong, 0]))


def test_several_threads_call_it():
    agrees(compiled := fast(module := layers()), module, X)
    with ThreadPoolExecutor(4) as pool:
        call = torch.no_grad()(lambda n: agrees(compiled, module, X * n))
        list(pool.map(call, range(64)))


def test_options(made):
    module, options = layers(), {"target": "x86:sapphirerapids", "precision": "bf16"}
    compiled = fast(module, options=options | {"emulate": True})
    assert_close(compiled(x := torch.randn(64, 16)), module(x), rtol=0, atol=3e-2)
    assert any("bf16" in name for name in made[0]().executor.executed)
    for wrong, message in ({"precission": "bf16"}, "mean precision"), ({"target": "x"}, "target"):
        with pytest.raises((RuntimeError, tensorize.TensorizeError), match=message):
            fast(lambda x: x + 1, options=wrong)(X)


def test_a_gpus_kernels_on_tensors_in_host_memory():
    agrees(fast(module := layers(), options={"target": "a100", "emulate": True}), module, X)


IN_A_NEW_PROCESS = """if True:
    import os, sys, threading, torch
    torch.manual_seed(0), torch.set_grad_enabled(False)
    module, x = torch.nn.Linear(256, 256), torch.randn(512, 256)
    compiled = torch.compile(module, backend="tensorize")
    for threads in 1, 3:
        torch.set_num_threads(threads)
        before = set(os.listdir("/proc/self/task"))
        result = compiled(x)
        print(len(set(os.listdir("/proc/self/task")) - before))
    before = set(os.listdir("/proc/self/task"))
    torch.testing.assert_close(result, module(x))
    started = set(os.listdir("/proc/self/task")) - before
    print(len(started), "tensorize.compiler.build" in sys.modules)
"""


def test_it_is_found_by_name_uses_pytorchs_threads_and_reuses_the_cache(tmp_path):
    settings = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "TENSORIZE_NO_CACHE": "0"}
    settings |= {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", IN_A_NEW_PROCESS]
    for compiles in "True", "False":
        said = subprocess.check_output(command, env=settings, text=True).split()
        assert said[1:] == ["2", "0", compiles]
