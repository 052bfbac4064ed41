"""The manual's tables for a log of `against_peers`."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorize.support.errors import TensorizeError
from tensorize.support.files import write_whole

Json = dict[str, Any]
BEGIN, END = "<!-- against_peers: begin -->\n", "<!-- against_peers: end -->\n"
PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
# The least geometric mean, and the least speed of any model.
TARGETS = {"untuned": (1.0, 0.85), "tuned": (1.1, 0.95)}
GEMM_TARGET = 0.9


def check_markers(page: Path) -> None:
    text = page.read_text() if page.is_file() else ""
    if text.count(BEGIN) != 1 or END not in text.partition(BEGIN)[2]:
        raise TensorizeError(
            f"{page} has no place for the tables. Add the lines {BEGIN.strip()} and {END.strip()}."
        )


def with_tables(text: str, log: Json) -> str:
    before, _, rest = text.partition(BEGIN)
    return before + BEGIN + "\n\n".join(_sections(log)) + "\n" + END + rest.partition(END)[2]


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


def _sections(log: Json) -> Iterator[str]:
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
        yield _table(headings, list(_summary(cases)))
        headings = ["Model", "Type", *(f"{name}, ms" for name in PEERS.values())]
        headings += ["Untuned, ms", "Speed", "Tuned, ms", "Speed", "Tuning, s"]
        yield _table(headings, [_model_row(case) for case in cases])
    if log["gemms"]:
        headings = ["GEMM, m x n x k", "Type", "Gop/s", "Peak", "Share"]
        yield _table(headings, [_gemm_row(case) for case in log["gemms"]])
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
        for build in TARGETS:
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
    for name, build, speeds in _speeds(log["models"]):
        least_mean, least = TARGETS[build]
        if (mean := statistics.geometric_mean(speeds.values())) < least_mean:
            yield f"The mean in {name}, {build}, is {mean:.2f}, under {least_mean:.2f}"
        for model in (x for x in speeds if speeds[x] < least):
            yield f"{model} in {name}, {build}, is {speeds[model]:.2f}, under {least:.2f}"
    for case in (x for x in log["gemms"] if "failure" not in x):
        if (share := case["gop_per_s"] / case["peak"]["gop_per_s"]) < GEMM_TARGET:
            yield f"{_name(case)} in {case['type']} is {share:.0%}, under {GEMM_TARGET:.0%}"


def _name(case: Json) -> str:
    return f"`{case['model']}`" if "model" in case else " x ".join(map(str, case["shape"]))


def _model_row(case: Json) -> list[str]:
    times, cells = case.get("median_ms", {}), [_name(case), case["type"]]
    for name in PEERS:
        in_fp32 = name in times and case["type"] == "bf16" != case["peers"][name]["precision"]
        cells.append(_milliseconds(times.get(name)) + " (fp32)" * in_fp32)
    for build in TARGETS:
        found = speed(case, build)
        cells.append(_milliseconds(found and times.get(build, times["untuned"])))
        cells.append(f"{found:.2f}" if found else "")
    return [*cells, f"{case['tuning_seconds']:.0f}" if "tuning_seconds" in case else ""]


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


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])
