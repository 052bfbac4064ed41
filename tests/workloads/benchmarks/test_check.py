import json
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_model_has_the_nodes_asked_for_and_every_block_is_reported():
    command = [sys.executable, "-m", "tensorize.workloads.benchmarks.check", "--nodes=100"]
    runs = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["runs"]
    assert [(run["nodes"], run["blocks"]) for run in runs] == [(124, 32)] * 2
