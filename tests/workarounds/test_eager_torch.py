import subprocess
import sys

import pytest

HIDE = "from tensorize.workarounds.eager_torch import *; keep_torch_from_tvm(); "
ASK = "import sys, tvm; print('torch' in sys.modules); import torch; print(torch.ones(2).sum())"


@pytest.mark.parametrize(("first", "is_loaded"), [("", True), (HIDE, False)])
def test_tvm_loads_pytorch_unless_it_is_kept_from_it(first, is_loaded):
    printed = subprocess.check_output([sys.executable, "-c", first + ASK], text=True)
    assert printed.split() == [str(is_loaded), "tensor(2.)"]
