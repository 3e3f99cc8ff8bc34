"""A diagnosis's settings, as `check` and `diagnose` show them."""

from ropekit._cli.report import Report
from ropekit._diagnosis.result import SETTINGS, Diagnosis, format_setting


def settings_table(report: Report, found: Diagnosis) -> None:
    values = {setting: getattr(found, setting) for setting in SETTINGS}
    rows = [
        [setting, "open" if value is None else format_setting(value)]
        for setting, value in values.items()
        if (value is not None or setting in found.open) and (setting, value) != ("blocks", 1)
    ]
    if found.axes:
        rows.append(["axes", format_setting(found.axes)])
    if found.widths:
        rows.append(["widths", f"{found.widths}, in each of which the frequencies restart"])
    if found.error is not None:
        rows.append(["error left", f"{found.error:.1e}, in {found.precision} data"])
    if found.call:
        rows.append(["in ropekit", found.call])
    report.table(rows)
