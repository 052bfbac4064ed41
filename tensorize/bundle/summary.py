"""Results as text. Bundles carry this file."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import geometric_mean

from tensorize.bundle.format import Json
from tensorize.report.text import visible

# The families that get a column of their own.
RINGS = ("wgmma", "tcgen05")
HEADINGS = ("default us", "best us", "TFLOP/s")
PEERS = {"cublas": "cuBLAS", "pytorch": "PyTorch"}
COMPARISON_HEADINGS = ("default us", "none us", "speedup")


def has_run(variant: Json) -> bool:
    return "ok" in variant or "skipped" in variant


def failures(results: Json) -> list[str]:
    return [
        f"{case['name']} {variant.get('label') or variant['config'] or ''}".strip()
        + f": {variant['failure']}"
        for case in results["cases"]
        for variant in case["variants"]
        if "failure" in variant
    ]


def summarise(results: Json) -> str:
    cases, failed = results["cases"], failures(results)
    variants = [variant for case in cases for variant in case["variants"]]
    passed = sum(variant.get("ok", False) for variant in variants)
    timed = [case for case in cases if "seconds" in case["variants"][0]]
    lines = _table([x for x in timed if not {"instructions", "pytorch_model"} & x.keys()], "cublas")
    lines += _table([case for case in timed if "pytorch_model" in case], "pytorch")
    lines += _comparisons([case for case in timed if "instructions" in case])
    for peer, name in PEERS.items():
        reasons = (case.get(peer, {}) for case in cases)
        untimed = dict.fromkeys(x.get("skipped") or x.get("failure") for x in reasons)
        lines += [f"{name} was not timed where {reason}." for reason in untimed if reason]
    lines += [f"FAILED {failure}" for failure in failed]
    counts = f"{passed} passed, {len(failed)} failed"
    if others := len(variants) - passed - len(failed):
        counts += f", {others} not run"
    how = "on hardware" if results["evidence"] == "hardware" else "emulated, so nothing was timed"
    lines.append(f"{results['target']} on {results['device']} ({how}): {counts}.")
    return "\n".join(map(visible, lines))


def _line(cells: Sequence[str], width: int, name: str) -> str:
    return "".join(f"{x:>11}" for x in [*cells, *[""] * width][:width]) + f"  {name}"


def _table(cases: Sequence[Json], peer: str) -> list[str]:
    """Only times that were taken in turn compare, so each goes by its ratio to the default's."""
    families, name = [x for x in RINGS if any(_ratios(case, x) for case in cases)], PEERS[peer]
    headings = [*HEADINGS, *(f"{x} us" for x in families)]
    headings += [f"{name} us", f"x {name}"] * any(peer in case for case in cases)
    rows, speedups = [], dict[str, list[float]]()
    for case in cases:
        default, theirs = case["variants"][0]["seconds"], case.get(peer, {})
        best = default * min([1.0, *_ratios(case)])
        cells = [_micro(default), _micro(best), f"{2 * case['macs'] / best / 1e12:.1f}"]
        for family in families:
            ratios = _ratios(case, family)
            cells.append(_micro(default * min(ratios)) if ratios else "")
        if "seconds" in theirs:
            seconds = default * theirs["seconds"] / theirs["default_seconds"]
            cells += [_micro(seconds), f"{seconds / best:.2f}"]
            speedups.setdefault(case["name"].partition("/")[0], []).append(seconds / best)
        rows.append(_line(cells, len(headings), case["name"]))
    rows += [
        f"{group}: {geometric_mean(each):.2f} x {name}, the geometric mean of {len(each)}."
        for group, each in speedups.items()
        if group and len(each) > 1
    ]
    return [_line(headings, len(headings), "case"), *rows] if rows else []


def _micro(seconds: float) -> str:
    return f"{seconds * 1e6:.1f}"


def _ratios(case: Json, family: str = "") -> list[float]:
    def is_of_family(variant: Json) -> bool:
        return family in variant.get("label", (variant["config"] or {}).get("loop", ""))

    timed = [x for x in case["variants"] if "default_seconds" in x]
    return [x["seconds"] / x["default_seconds"] for x in timed if is_of_family(x)]


def _comparisons(cases: Sequence[Json]) -> list[str]:
    """Each program against its `--instruction none` build."""
    rows = []
    for case in cases:
        default, plain = case["variants"]
        cells = [f"{default['seconds'] * 1e6:.1f}"]
        if "seconds" in plain:
            ours, theirs = plain["default_seconds"], plain["seconds"]
            cells = [f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", f"{theirs / ours:.2f}"]
        used = ", ".join(case["instructions"]) or "no instruction"
        rows.append(_line(cells, 3, f"{case['name']} ({used})"))
    return [_line(COMPARISON_HEADINGS, 3, "program"), *rows] if rows else []
