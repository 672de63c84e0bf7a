"""A validation report as one page, which has no script and loads nothing."""

import collections
import html
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from fedcore import _core
from fedcore.structure.differences import Difference
from fedcore.structure.escaping import printable, tagged

if TYPE_CHECKING:
    from fedcore.structure.reports import ValidationReport

_FINDINGS_SHOWN = 5
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 900, 280, 80, 40, 245
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>fedcore validate</title>
<style>
:root { color-scheme: light dark; --pass: #1b8a80; --fail: #d1453b; --line: #8885 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 1.8em }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3em 1em .3em 0 }
td { border-top: 1px solid var(--line); overflow-wrap: break-word; max-width: 40em }
td p { margin: 0 } tr:target { background: var(--line) }
.pass { color: var(--pass); fill: var(--pass) } .fail { color: var(--fail); fill: var(--fail) }
svg { max-width: 900px; overflow: visible; font-size: 12px } svg text { fill: currentColor }
svg line { stroke: var(--line) }
</style>
"""


def render(report: "ValidationReport") -> str:
    findings = collections.defaultdict[Hashable, list[str]](list)
    for group in report.groups:
        words = _sentence(group.difference)
        for name in group.candidates:
            findings[name].append(words)
    parts = [_HEAD, tagged("h1", [report._headline()])]
    parts += [tagged("p", (_sentence(g.difference) for g in report.groups if not g.candidates))]
    parts += [tagged("p", map(printable, report.hints()))]
    if report.norms:
        parts += ["<h2>Norms</h2>", *_plot(report.norms, findings.keys())]
    # The groups come gravest first, and so do the candidates that they name.
    names = list({**dict.fromkeys(findings), **report.norms})
    rows = {name: number for number, name in enumerate(report.norms)}
    parts += ["<h2>Candidates</h2><table><tr>"]
    parts += [tagged("th", ["candidate", "result", "norm", "findings"]), "</tr>"]
    for name in names:
        found, norm = findings.get(name, []), report.norms.get(name, math.nan)
        result, more = "fail" if found else "pass", len(found) - _FINDINGS_SHOWN
        lines = found[:_FINDINGS_SHOWN] + [f"and {more:,} more"] * (more > 0)
        parts += [
            f'<tr id="row{rows[name]}">' if name in rows else "<tr>",
            tagged("td", [printable(str(name))]),
            f'<td class="{result}">{result}</td>',
            tagged("td", ["-" if math.isnan(norm) else f"{norm:.6g}"]),
            f"<td>{tagged('p', lines)}</td></tr>",
        ]
    parts.append("</table>")
    if report.skipped:
        parts += ["<h2>Skipped</h2><table><tr>", tagged("th", ["what", "why", "in"]), "</tr>"]
        for skipped in report.skipped:
            cells = skipped.name, skipped.reason, ", ".join(map(str, skipped.candidates)) or "all"
            parts += ["<tr>", tagged("td", map(_brief, cells)), "</tr>"]
        parts.append("</table>")
    return "\n".join([*parts, "</html>"])


def _sentence(found: Difference) -> str:
    place = f" at {_core.format_path(found.path)}" * bool(found.path)
    return _brief(f"{found.kind}{place}: expected {found.a}, found {found.b}")


def _brief(text: str) -> str:
    return printable(text if len(text) <= 400 else f"{text[:200]}...{text[-200:]}")


def _plot(norms: Mapping[Hashable, float], failed: Iterable[Hashable]) -> Iterator[str]:
    known, failed = [norm for norm in norms.values() if math.isfinite(norm)], set(failed)
    low, high = min(known, default=0.0), max(known, default=0.0)
    # One huge norm would flatten all the others.
    is_log = 0 < 100 * low < high
    low, high = (math.log10(low), math.log10(high)) if is_log else (low, high)
    if high - low <= 1e-6 * abs(high):
        low, high = 0.0, 2 * high or 1.0

    def height(level: float) -> str:
        return f"{_BOTTOM - (level - low) / (high - low) * (_BOTTOM - _TOP):.1f}"

    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Each candidate\'s norm">'
    digits = 3 if is_log else 3 + round(math.log10(high / (high - low)))
    for level in (low + (high - low) * step / 4 for step in range(5)):
        y, label = height(level), f"{10**level if is_log else level:.{digits}g}"
        yield f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{y}" y2="{y}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y}" dy="4" text-anchor="end">{label}</text>'
    if len(known) < len(norms):
        yield f'<text x="{_LEFT - 8}" y="16" text-anchor="end">no norm</text>'
    caption = f"The candidates in their order{', on a logarithmic scale' * is_log}. Squares failed."
    yield f'<text x="{_LEFT}" y="{_HEIGHT - 8}">{caption}</text>'
    for number, (name, norm) in enumerate(norms.items()):
        x = f"{_LEFT + (number + 0.5) / len(norms) * (_WIDTH - _LEFT):.1f}"
        y = height(math.log10(norm) if is_log else norm) if math.isfinite(norm) else "12"
        mark = (
            '<rect x="-5" y="-5" width="10" height="10"/>' if name in failed else '<circle r="4"/>'
        )
        title = html.escape(f"{printable(str(name))}: {norm:.6g}")
        yield (
            f'<a href="#row{number}"><g class="{"fail" if name in failed else "pass"}" '
            f'transform="translate({x} {y})"><title>{title}</title>{mark}</g></a>'
        )
    yield "</svg>"
