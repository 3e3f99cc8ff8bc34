"""Results as tables in plain text."""

import textwrap
from collections import Counter, defaultdict

from bench.cases import Case, cases_on
from bench.implementations import IMPLEMENTATIONS, PEERS
from bench.records import Results
from bench.targets import SHARE, fastest_peer, targets_of

Rows = list[list[str]]

_METRICS = {
    "us": "Microseconds per call",
    "between_us": "Microseconds per call, between ordinary kernels",
    "host_us": "Microseconds of host time",
    "peak_bytes": "Peak extra memory, MB",
}
_OWN_TABLES = ("model", "projection")
_TROUBLES = ("wrong", "failed", "untimed", "unavailable")


def render(results: Results) -> str:
    """Peers show their fastest correct variant; the JSON has the others."""
    machine = results.machine
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [f"{machine['hardware']}; {machine['date']}; {versions}."]
    sections = [(title, _figures(results, metric)) for metric, title in _METRICS.items()]
    sections += [
        ("Whole models, milliseconds per step", _whole_models(results)),
        ("The projection, microseconds", _projections(results)),
        ("Other calls", _others(results)),
        ("Not measured", _troubles(results)),
        _targets(results),
    ]
    for title, rows in sections:
        if len(rows) > 1:
            parts.append(_text(title, rows))
    return "\n\n".join(parts) + "\n"


def _cases(results: Results) -> list[Case]:
    ran = {record.case for record in results.records}
    return [case for name, case in cases_on(results.device).items() if name in ran]


def _number(value: float | None, metric: str) -> str:
    if value is None:
        return ""
    if metric == "peak_bytes":
        return f"{value / 1e6:.1f}"
    return f"{value:.{2 if value < 10 else 1 if value < 1000 else 0}f}"


def _ratio(top: float | None, bottom: float | None) -> str:
    return f"{top / bottom:.3f}" if top and bottom else ""


def _columns(results: Results) -> list[str]:
    ceilings = ["ceiling", "ceiling/int32"]
    return ["ropekit", "ropekit/tables", "ropekit/lookup", *ceilings, *(f"{p}/*" for p in PEERS)]


def _figures(results: Results, metric: str) -> Rows:
    columns = _columns(results)
    header = [name.removeprefix("ropekit/").removesuffix("/*") for name in columns]
    rows = [["case", *header, "of ceiling", "/ best peer"]]
    for case in _cases(results):
        figures = {name: results.figure(case.name, name, metric) for name in columns}
        if all(figure is None for figure in figures.values()):
            continue
        cells = [
            _number(figure, metric) or _trouble(results, case, name)
            for name, figure in figures.items()
        ]
        own = None if metric == "peak_bytes" else figures["ropekit"]
        peer = fastest_peer(results, case, metric)
        rows.append([case.name, *cells, _ratio(figures["ceiling"], own), _ratio(own, peer)])
    used = [i for i in range(len(rows[0])) if any(row[i] for row in rows[1:])]
    return [[row[i] for i in used] for row in rows]


def _trouble(results: Results, case: Case, name: str) -> str:
    for record in results.records:
        named = name in (record.variant, f"{record.implementation}/*")
        if named and record.case == case.name and record.status in _TROUBLES:
            return record.status
    return ""


def _whole_models(results: Results) -> Rows:
    names = ["stock", "patched", "liger", "floor"]
    rows = [["case", *names, "share", "stock MB", "patched MB"]]
    for case in _cases(results):
        if case.op == "model":
            variants = [f"model/{name}" for name in names]
            times = [results.figure(case.name, variant, "us") for variant in variants]
            peaks = [results.figure(case.name, variant, "peak_bytes") for variant in variants[:2]]
            figures = [*(time and time / 1e3 for time in times), SHARE.value(results, case)]
            cells = ["" if figure is None else f"{figure:.2f}" for figure in figures]
            rows.append([case.name, *cells, *(_number(peak, "peak_bytes") for peak in peaks)])
    return rows


def _projections(results: Results) -> Rows:
    names = ["product", "two-steps", "project"]
    rows = [["case", *names, "one kernel", "/ product", "/ two steps", "host / two steps"]]
    for case in _cases(results):
        if case.op == "project":
            times = [results.figure(case.name, f"projection/{name}", "us") for name in names]
            fused = "yes" if results.figure(case.name, "projection/project", "fused") else "no"
            ratios = [_ratio(times[2], rival) for rival in times[:2]]
            hosts = [results.figure(case.name, f"projection/{name}", "host_us") for name in names]
            ratios.append(_ratio(hosts[2], hosts[1]))
            rows.append([case.name, *(_number(time, "us") for time in times), fused, *ratios])
    return rows


def _others(results: Results) -> Rows:
    """The variants that have no column: adapters and the diagnosis."""
    rows = [["case", "call", "us", "host us", "peak MB"]]
    for record in results.records:
        is_peer = IMPLEMENTATIONS[record.implementation].is_peer
        has_column = record.variant in _columns(results) or record.implementation in _OWN_TABLES
        if record.figures and not is_peer and not has_column:
            cells = (_number(record.figures.get(m), m) for m in ("us", "host_us", "peak_bytes"))
            rows.append([record.case, record.variant, *cells])
    return rows


def _troubles(results: Results) -> Rows:
    cases = defaultdict(list)
    for record in results.records:
        if record.status in _TROUBLES:
            reason = textwrap.shorten(f"{record.status}: {record.reason}", 120, placeholder=" ...")
            cases[record.variant, reason].append(record.case)
    rows = [["call", "cases", "why"]]
    for (variant, reason), names in cases.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        rows.append([variant, "all" if names[0] == "*" else names[0] + more, reason])
    return rows


def _targets(results: Results) -> tuple[str, Rows]:
    rows = [["case", "targets"]]
    counts: Counter[str] = Counter()
    for case in _cases(results):
        verdicts = []
        for target in targets_of(case):
            value = target.value(results, case)
            verdict = "open" if value is None else "met" if target.is_met(value) else "MISSED"
            counts[verdict] += 1
            if value is not None:
                verdicts.append(f"{verdict}: {target.label} {value:.3f} ({target.bound})")
        if verdicts:
            rows.append([case.name, "; ".join(verdicts)])
    return "Targets: {met} met, {MISSED} missed, {open} not measured".format_map(counts), rows


def _text(title: str, rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([title, *lines])
