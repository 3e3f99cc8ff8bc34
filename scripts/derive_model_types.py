"""Writes the table of model types, by probing the installed transformers.

    python -m scripts.derive_model_types

It rewrites src/frequencies/config/model_types.inc and the lists in docs/models.md. model_rows.py
says what a row holds.
"""

from __future__ import annotations

import json
import logging
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import transformers

from scripts.model_defaults import Row
from scripts.model_rows import derive_table

ROOT = Path(__file__).parents[1]
TABLE = ROOT / "src/frequencies/config/model_types.inc"
DOCS = ROOT / "docs/models.md"


def read_table() -> dict[str, Row]:
    rows = re.findall(r'^\{"(.+?)", R"\((.+)\)"\},$', TABLE.read_text(), re.M)
    return {name: json.loads(row) for name, row in rows}


def release(text: str = f"transformers {transformers.__version__}") -> str:
    """The version that the text names, such as "5.27". The installed one by default."""
    return str(re.findall(r"transformers (\d+\.\d+)", text)[0])


def table_source(rows: dict[str, Row], without_rope: list[str]) -> str:
    names = " ".join(f'"{name}",' for name in without_rope)
    lines = [
        f"// Written by scripts/derive_model_types.py from transformers {release()}. Do not edit.",
        "// clang-format off",
        f"constexpr std::array<Row, {len(rows)}> kRows{{{{",
        # Some configs fill their dicts from a set, in an order that changes from run to run.
        *(f'{{"{name}", R"({json.dumps(row, sort_keys=True)})"}},' for name, row in rows.items()),
        "}};",
        "",
        f"constexpr std::array<std::string_view, {len(without_rope)}> kWithoutRope{{",
        *textwrap.wrap(names, 100, break_on_hyphens=False),
        "};",
    ]
    return "\n".join(lines) + "\n"


def docs_lists(rows: dict[str, Row]) -> str:
    read: dict[str, list[str]] = defaultdict(list)
    refused: dict[str, list[str]] = defaultdict(list)
    for name, row in rows.items():
        if "refused" in row:
            refused[row["refused"]].append(name)
        elif "text" in row:
            read["that of the text model inside"].append(name)
        else:
            traits = [f"`{row['pairing']}`"]
            traits += ["latent attention"] * ("latent" in row) + ["several axes"] * ("axes" in row)
            read[", ".join(traits)].append(name)

    def table(title: str, groups: dict[str, list[str]]) -> str:
        lines = (f"| {key} | {', '.join(names)} |\n" for key, names in sorted(groups.items()))
        return f"| {title} | `model_type` |\n|---|---|\n{''.join(lines)}"

    return f"{table('RoPE', read)}\n{table('refused because', refused)}"


def main() -> None:
    transformers.logging.set_verbosity(logging.CRITICAL)
    rows, without_rope = derive_table()
    TABLE.write_text(table_source(rows, without_rope))
    head, marker, _ = DOCS.read_text().partition("<!-- written by derive_model_types.py -->\n")
    DOCS.write_text(head + marker + docs_lists(rows))


if __name__ == "__main__":
    main()
