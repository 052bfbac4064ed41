"""A tuning run as one HTML page, which loads nothing and runs no script."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence

from tensorize.report.text import visible
from tensorize.search.result import Tuning

WIDTH, HEIGHT, LEFT, BOTTOM, EDGE = 440, 220, 46, 34, 12
STYLE = """
:root { color-scheme: light dark; font: 15px system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
pre { overflow-x: auto }
figure { display: inline-block; width: 29rem; max-width: 100%; margin: 0 1rem 1.5rem 0;
  vertical-align: top; overflow-wrap: anywhere }
small { display: block; opacity: .7 }
text { fill: currentColor; font-size: 11px }
line { stroke: #8884 } line.default { stroke: currentColor; stroke-dasharray: 4 }
circle { fill: #888a } .failed { fill: #d33 }
path { fill: none; stroke: #2a7de1; stroke-width: 2 }
"""
Point = tuple[float, float]


def escape(text: str) -> str:
    return html.escape(visible(text, keep="\n"))


def _ticks(most: float) -> list[float]:
    """About five round numbers, from 0 to at least `most`."""
    power = 10.0 ** math.floor(math.log10(most / 5))
    step = next(power * n for n in (1, 2, 5, 10) if power * n * 6 >= most)
    return [step * at for at in range(math.ceil(most / step) + 1)]


def _plot(best: Sequence[Point], tried: Sequence[tuple[float, float | None]], unit: str) -> str:
    speeds = [y for _, y in [*best, *tried] if y]
    across, up = _ticks(max(5, best[-1][0])), _ticks(max([1.1, *speeds]))

    def x(value: float) -> float:
        return round(LEFT + value / across[-1] * (WIDTH - LEFT - EDGE), 1)

    def y(value: float) -> float:
        return round(HEIGHT - BOTTOM - value / up[-1] * (HEIGHT - BOTTOM - EDGE), 1)

    def rule(value: float, kind: str = "") -> str:
        ends = f'x1="{LEFT}" x2="{WIDTH - EDGE}" y1="{y(value)}" y2="{y(value)}"'
        return f'<line class="{kind}" {ends}/>'

    def label(at: Point, anchor: str, text: str) -> str:
        return f'<text x="{at[0]}" y="{at[1]}" text-anchor="{anchor}">{text}</text>'

    parts = [rule(n) + label((LEFT - 6, y(n) + 4), "end", f"{n:g}x") for n in up]
    parts += [label((x(n), HEIGHT - BOTTOM + 15), "middle", f"{n:g}") for n in across]
    parts += [label((x(across[-1] / 2), HEIGHT - 3), "middle", unit), rule(1, "default")]
    parts += [
        f'<circle class="{"" if speed else "failed"}" cx="{x(at)}" cy="{y(speed or 0)}" r="3">'
        f"<title>{f'{speed:.2f}x' if speed else 'failed'}</title></circle>"
        for at, speed in tried
    ]
    steps = "".join(f"H{x(at)}V{y(speed)}" for at, speed in best)
    parts.append(f'<path d="M{x(best[0][0])} {y(best[0][1])}{steps}"/>')
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img">{"".join(parts)}</svg>'


def _figure(title: str, note: str, plot: str) -> str:
    caption = f"<b>{escape(title)}</b><small>{escape(note)}</small>"
    return f"<figure><figcaption>{caption}</figcaption>{plot}</figure>"


def html_page(tuning: Tuning) -> str:
    figures = []
    if tuning.history:
        overall = [(trial.seconds, trial.overall) for trial in tuning.history]
        note = "The kernels timed so far, each weighted by its time in the model"
        figures.append(_figure("All kernels", note, _plot(overall, [], "seconds")))
    for kernel in sorted(tuning.kernels, key=lambda x: -(x.default_ms or 0) * x.uses):
        if trials := list(enumerate((x for x in tuning.history if x.key == kernel.key), 1)):
            best, tried = [(n, x.best) for n, x in trials], [(n, x.speedup) for n, x in trials]
            figures.append(_figure(kernel.source, kernel.key, _plot(best, tried, "trials")))
    legend = (
        "Speed over the default's. Each dot is a trial, red if it failed, and the line is the best "
        "so far. These kernels were timed alone; the table has the last word."
    )
    title = escape(f"Tuning for {tuning.target}")
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width">',
            f"<title>{title}</title>\n<style>{STYLE}</style>\n<h1>{title}</h1>",
            f"<pre>{escape(str(tuning))}</pre>",
            f"<p>{legend if figures else 'This run timed nothing, so it has no curves.'}</p>",
            *figures,
            "</html>\n",
        ]
    )
