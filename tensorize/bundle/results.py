"""What `bundle import` does: from the runner's results to tuning records."""

from __future__ import annotations

import json
import statistics
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from scipy.stats import spearmanr

from tensorize.bundle.format import RESULTS_FORMAT, VERSION, Json
from tensorize.bundle.recordings import disagreements
from tensorize.bundle.summary import failures, summarise
from tensorize.search.records.database import Database
from tensorize.search.records.record import HARDWARE, Record
from tensorize.support.errors import TensorizeError

_ADVICE = "Give the file that `python BUNDLE` wrote on the GPU machine."
_MALFORMED = (ValueError, KeyError, TypeError, IndexError, AttributeError, ArithmeticError)
# Among fewer configurations, an order says too little.
FEWEST_RANKED = 4
MOST_DEPTH = 32


def import_results(path: Path, db: Path | None) -> tuple[dict[str, Any], str]:
    """What `bundle import --json` says, and its text. All records are stored, or none."""
    try:
        results = read_results(path)
        lines, records = [summarise(results)], []
        if results["evidence"] != HARDWARE:
            lines.append("Nothing is stored, since nothing was measured.")
        elif results["target"] != (found := _device_target(results)):
            lines.append(f"Nothing is stored: to tune for this GPU, pack with --target {found}.")
        else:
            records = list(_records(results))
        correlations = _estimate_correlations(results)
        recorded = recordings_in(results)
        wrong = wrongly_emulated(results)
    except _MALFORMED as error:
        raise TensorizeError(f"{path} is damaged or cut short ({error!r}). {_ADVICE}") from None
    added = Database(db, write=True).add(records) if records else 0
    if records:
        lines.append(f"Stored {added} new records, of {len(records)}.")
    correlation = statistics.median(correlations) if correlations else None
    if correlation is not None:
        lines.append(
            f"Rank correlation of the estimates with these times: {correlation:.2f}, "
            f"the median over {len(correlations)} of the cases."
        )
    if recorded:
        agreeing = len(recorded) - len(wrong)
        lines.append(
            f"The emulator agrees with {agreeing} of {len(recorded)} recorded instructions."
        )
        lines += [f"FAILED the emulator's {name}" for name in wrong]
    failed = failures(results) + [f"the emulator's {name}" for name in wrong]
    data = {key: results[key] for key in ("target", "device", "evidence")}
    data["estimate_correlation"] = correlation
    return {"ok": not failed, **data, "records": added, "failures": failed}, "\n".join(lines)


def read_results(path: Path) -> Json:
    try:
        if zipfile.is_zipfile(path):
            raise TensorizeError(f"{path} is a bundle or an artifact, not results. {_ADVICE}")
        results = json.loads(path.read_bytes())
        _check_depth(results, MOST_DEPTH)
    except OSError as error:
        raise TensorizeError(f"Cannot read {path}: {error.strerror}. {_ADVICE}") from None
    except RecursionError:
        raise TensorizeError(
            f"{path} does not hold a bundle's results: its JSON is nested more than {MOST_DEPTH} "
            f"levels deep. {_ADVICE}"
        ) from None
    if not isinstance(results, dict) or results.get("format") != RESULTS_FORMAT:
        raise TensorizeError(f"{path} does not hold a bundle's results. {_ADVICE}")
    if results["version"] > VERSION:
        raise TensorizeError(
            f"{path} has format version {results['version']}, and this tensorize reads up to "
            f"{VERSION}. Upgrade tensorize."
        )
    return results


def _check_depth(value: Any, levels: int) -> None:
    """What Python only just parses, it might store and then fail to read."""
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for part in value.values() if isinstance(value, dict) else value:
            _check_depth(part, levels - 1)


def recordings_in(results: Json) -> dict[str, Sequence[str]]:
    """By instruction: its inputs and then its output on the GPU, in Base64."""
    firsts = ((case["instruction"], case["variants"][0]) for case in results["cases"])
    return {name: variant["recording"] for name, variant in firsts if "recording" in variant}


def wrongly_emulated(results: Json) -> list[str]:
    """A chip's bits must be the emulator's. Those of an earlier emulator need only be near."""
    if not (recorded := recordings_in(results)):
        return []
    is_measured = results["evidence"] == HARDWARE
    target = _device_target(results) if is_measured else results["target"]
    return disagreements(recorded, int(target.removeprefix("cuda:sm_")), is_measured)


def _estimate_correlations(results: Json) -> list[float]:
    correlations = []
    for case in results["cases"]:
        timed = [x for x in case["variants"] if "estimate" in x and "seconds" in x]
        if len(timed) >= FEWEST_RANKED:
            ratios = [x["seconds"] / x.get("default_seconds", x["seconds"]) for x in timed]
            estimates = [float(x["estimate"]) for x in timed]
            if len(set(estimates)) > 1 and len(set(ratios)) > 1:  # equal values have no order
                correlations.append(float(spearmanr(estimates, ratios).statistic))
    return correlations


def _device_target(results: Json) -> str:
    """The first bundles were for NVIDIA alone, and give only the compute capability."""
    return results.get("device_target") or f"cuda:sm_{results['capability']}"


def _records(results: Json) -> Iterator[Record]:
    common = {key: _text(results[key]) for key in ("chip", "device", "date", "release")}
    for case in results["cases"]:
        if case["key"] is None:
            continue
        default, *candidates = case["variants"]
        for variant in candidates:
            if "failure" in variant:
                outcome: dict[str, Any] = {"failure": _text(variant["failure"])}
            elif "seconds" in variant:
                outcome = {key: variant[key] for key in ("seconds", "default_seconds")}
            else:
                continue
            yield Record(
                key=_text(case["key"]),
                config=variant["config"],
                default_config=default["config"],
                features=tuple(variant["features"]),
                **common,
                **outcome,
            )


def _text(value: object) -> Any:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not text")
    return value
