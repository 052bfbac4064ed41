"""The manual's tables for a log of `against_peers`."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorize.support.files import write_whole
from tensorize.workloads.benchmarks import pages

Json = dict[str, Any]
NAME = "against_peers"
PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
BUILDS = "untuned", "tuned"
# Untuned: the least geometric mean, and the least speed of a model that is not near the peak.
LEAST_MEAN, LEAST_SPEED, NEAR_PEAK = 1.5, 1.25, 0.9
# From tuning: the least geometric mean, and what is more than noise for a loss.
LEAST_GAIN, LEAST_TUNED = 1.08, 0.97


def with_tables(text: str, log: Json) -> str:
    return pages.with_section(text, NAME, sections(log))


def write(page: Path, log: Json) -> None:
    write_whole(page, with_tables(page.read_text(), log))


def progress(case: Json) -> str:
    cells = _model_row(case) if "model" in case else _gemm_row(case)
    return " | ".join([*cells, f"took {case['seconds']:.0f} s", *_remarks(case)])


def speed(case: Json, build: str) -> float | None:
    """Against the faster peer. Where tuning changed no kernel, the two builds are one."""
    if "failure" in case or (build == "tuned" and "tuning_seconds" not in case):
        return None
    times = case["median_ms"]
    return float(min(times[x] for x in PEERS if x in times) / times.get(build, times["untuned"]))


def sections(log: Json) -> Iterator[str]:
    cases, threads = log["models"], log["threads"]
    versions = {
        f"{PEERS[name]} {peer['version'].partition('-')[0]}"
        for case in cases
        for name, peer in case.get("peers", {}).items()
        if "version" in peer
    }
    command = log["command"].replace(" --resume", "")  # with it, nothing would be measured again
    yield f"```text\n{command}\n```"
    facts = [log["cpu"], f"{threads} thread{'s' * (threads > 1)}", *sorted(versions)]
    yield f"Measured on hardware on {log['date'][:10]}: {', '.join(facts)}."
    if cases:
        headings = ["Type", "Build", "Models", "Geometric mean", "Worst"]
        yield pages.table(headings, list(_summary(cases)))
        headings = ["Model", "Type", *(f"{name}, ms" for name in PEERS.values())]
        headings += ["Untuned, ms", "Speed", "Of the peak", "Gain from tuning", "Tuning, s"]
        yield pages.table(headings, [_model_row(case) for case in cases])
    if log["gemms"]:
        headings = ["GEMM, m x n x k", "Type", "Gop/s", "Peak", "Share"]
        yield pages.table(headings, [_gemm_row(case) for case in log["gemms"]])
    if remarks := [
        f"- {_name(case)} in {case['type']}: {remark}."
        for case in (*cases, *log["gemms"])
        for remark in _remarks(case)
    ]:
        yield "\n".join(remarks)


def _speeds(cases: Sequence[Json]) -> Iterator[tuple[str, str, dict[str, float]]]:
    """Each type and build, with its models' speeds."""
    for name in dict.fromkeys(case["type"] for case in cases):
        among = [case for case in cases if case["type"] == name]
        for build in BUILDS:
            if speeds := {x["model"]: found for x in among if (found := speed(x, build))}:
                yield name, build, speeds


def _summary(cases: Sequence[Json]) -> Iterator[list[str]]:
    for name, build, speeds in _speeds(cases):
        count = f"{len(speeds)} of {sum(case['type'] == name for case in cases)}"
        mean = statistics.geometric_mean(speeds.values())
        worst = min(speeds, key=speeds.__getitem__)
        yield [name, build, count, f"{mean:.2f}", f"{speeds[worst]:.2f}, `{worst}`"]


def misses(log: Json) -> Iterator[str]:
    """For whoever runs the benchmark; the manual has the figures alone."""
    cases = {(x["model"], x["type"]): x for x in log["models"] if "failure" not in x}
    for name, _, speeds in (x for x in _speeds(log["models"]) if x[1] == "untuned"):
        if (mean := statistics.geometric_mean(speeds.values())) < LEAST_MEAN:
            yield f"The mean in {name} is {mean:.2f}, under {LEAST_MEAN}"
        for model, own in speeds.items():
            if own < LEAST_SPEED and cases[model, name]["share_of_peak"] < NEAR_PEAK:
                yield f"{model} in {name} is {own:.2f}, under {LEAST_SPEED}"
    gains = {key: _gain(x) for key, x in cases.items() if "tuning_seconds" in x}
    if gains and (mean := statistics.geometric_mean(gains.values())) < LEAST_GAIN:
        yield f"Tuning gains {mean:.2f}, under {LEAST_GAIN}"
    for (model, name), gain in gains.items():
        if gain < LEAST_TUNED:
            yield f"Tuning made {model} in {name} slower, at {gain:.2f}"
    for case in (x for x in log["gemms"] if "failure" not in x):
        if (share := case["gop_per_s"] / case["peak"]["gop_per_s"]) < NEAR_PEAK:
            yield f"{_name(case)} in {case['type']} is {share:.0%}, under {NEAR_PEAK:.0%}"


def _gain(case: Json) -> float:
    times = case["median_ms"]
    return float(times["untuned"] / times.get("tuned", times["untuned"]))


def _name(case: Json) -> str:
    return f"`{case['model']}`" if "model" in case else " x ".join(map(str, case["shape"]))


def _model_row(case: Json) -> list[str]:
    times, cells = case.get("median_ms", {}), [_name(case), case["type"]]
    for name in PEERS:
        in_fp32 = name in times and case["type"] == "bf16" != case["peers"][name]["precision"]
        cells.append(_milliseconds(times.get(name)) + " (fp32)" * in_fp32)
    if found := speed(case, "untuned"):
        cells += [_milliseconds(times["untuned"]), f"{found:.2f}", f"{case['share_of_peak']:.0%}"]
    if "tuning_seconds" in case:
        cells += [f"{_gain(case):.2f}", f"{case['tuning_seconds']:.0f}"]
    return [*cells, *[""] * 5][: 7 + len(PEERS)]


def _gemm_row(case: Json) -> list[str]:
    if "failure" in case:
        return [_name(case), case["type"], "", "", ""]
    rate, peak = case["gop_per_s"], case["peak"]["gop_per_s"]
    return [_name(case), case["type"], f"{rate:.0f}", f"{peak:.0f}", f"{rate / peak:.0%}"]


def _remarks(case: Json) -> Iterator[str]:
    if "failure" in case:
        yield f"**failed**: {case['failure']}"
    if not case.get("quiet", True):
        yield "an engine's threads did not go to sleep between turns"
    for name, peer in case.get("peers", {}).items():
        if "failure" in peer:
            yield peer["failure"].rstrip(".")
        elif peer["difference"] > case["tolerance"]:
            others = [
                f", and from {PEERS[other]}'s by {x['difference']:.2g}"
                for other, x in case["peers"].items()
                if other != name and "difference" in x
            ]
            yield (
                f"the outputs differ from {PEERS[name]}'s by {peer['difference']:.2g}"
                f"{''.join(others)}; the tolerance is {case['tolerance']:g}"
            )


def _milliseconds(value: float | None) -> str:
    return "" if value is None else f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"
