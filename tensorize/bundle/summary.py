"""Results as text. Bundles carry this file."""

from __future__ import annotations

from collections.abc import Sequence

from tensorize.bundle.format import Json

HEADINGS = ("default us", "best us", "TFLOP/s")
PEER_HEADINGS = ("cuBLAS us", "x cuBLAS")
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
    lines = _table([case for case in timed if "instructions" not in case])
    lines += _comparisons([case for case in timed if "instructions" in case])
    reasons = (case.get("cublas", {}) for case in cases)
    untimed = dict.fromkeys(x.get("skipped") or x.get("failure") for x in reasons)
    lines += [f"cuBLAS was not timed where {reason}." for reason in untimed if reason]
    lines += [f"FAILED {failure}" for failure in failed]
    counts = f"{passed} passed, {len(failed)} failed"
    if others := len(variants) - passed - len(failed):
        counts += f", {others} not run"
    how = "on hardware" if results["evidence"] == "hardware" else "emulated, so nothing was timed"
    return "\n".join([*lines, f"{results['target']} on {results['device']} ({how}): {counts}."])


def _line(cells: Sequence[str], width: int, name: str) -> str:
    return "".join(f"{x:>11}" for x in [*cells, *[""] * width][:width]) + f"  {name}"


def _table(cases: Sequence[Json]) -> list[str]:
    headings = HEADINGS + (PEER_HEADINGS if any("cublas" in case for case in cases) else ())
    rows = [_line(_cells(case), len(headings), case["name"]) for case in cases]
    return [_line(headings, len(headings), "case"), *rows] if rows else []


def _cells(case: Json) -> list[str]:
    # Only times that were taken in turn compare, so each goes by its ratio to the default's.
    default, peer = case["variants"][0]["seconds"], case.get("cublas", {})
    ratios = [
        x["seconds"] / x["default_seconds"] for x in case["variants"] if "default_seconds" in x
    ]
    best = default * min([1.0, *ratios])
    cells = [f"{default * 1e6:.1f}", f"{best * 1e6:.1f}", f"{2 * case['macs'] / best / 1e12:.1f}"]
    if "seconds" in peer:
        theirs = default * peer["seconds"] / peer["default_seconds"]
        cells += [f"{theirs * 1e6:.1f}", f"{theirs / best:.2f}"]
    return cells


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
