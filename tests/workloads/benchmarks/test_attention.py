import argparse

from tensorize.workloads.benchmarks import attention


def test_it_compares_equal_results_and_counts_only_the_pairs_in_sight():
    flags = {"threads": [1], "tokens": [24], "head_size": [16], "seconds": 0.001, "form": None}
    arguments = argparse.Namespace(precision="keep", against="onnxruntime", **flags)
    plain, padded, causal = attention.measure(arguments)["runs"]
    for run, pairs in (plain, 24 * 24), (padded, 24 * 24), (causal, 24 * 25 // 2):
        assert list(run["median_ms"]) == ["tensorize", "onnxruntime"]
        operations = run["gflops"] * 1e6 * run["median_ms"]["tensorize"]
        assert round(operations) == 4 * attention.HEADS * 16 * pairs
