"""Results, as workers log them and as the JSON file holds them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

Status = Literal["ok", "wrong", "failed", "unsupported", "unavailable", "untimed"]


@dataclass(frozen=True)
class Record:
    case: str
    variant: str  # an implementation's name, or that and "/" and one of its other calls
    status: Status
    reason: str = ""
    error: float | None = None
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def implementation(self) -> str:
        return self.variant.partition("/")[0]


class Log:
    """One worker's records, a line each. A later line replaces an earlier one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.end_marker = path.with_suffix(".done")

    def write(self, record: Record) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(asdict(record)) + "\n")

    def read(self) -> dict[tuple[str, str], Record]:
        text = self.path.read_text() if self.path.exists() else ""
        records = (Record(**json.loads(line)) for line in text.split("\n")[:-1])
        return {(record.case, record.variant): record for record in records}


@dataclass(frozen=True)
class Results:
    device: str
    machine: dict[str, Any]
    records: list[Record]

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n")
        partial.replace(path)

    @staticmethod
    def load(path: Path) -> "Results":
        saved = json.loads(path.read_text())
        return Results(saved["device"], saved["machine"], [Record(**r) for r in saved["records"]])

    def figure(self, case: str, name: str, metric: str) -> float | None:
        """The best figure among the correct calls of a variant, or of a whole implementation."""
        whole = name.endswith("/*")
        return min(
            (
                record.figures[metric]
                for record in self.records
                if record.case == case and metric in record.figures
                if name == (f"{record.implementation}/*" if whole else record.variant)
            ),
            default=None,
        )
