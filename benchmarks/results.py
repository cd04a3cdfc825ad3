"""benchmarks/results.json, in which each benchmark keeps its own targets and figures, and its table in the docs."""

import json
import os
import platform
import re
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from airflow_trainer_provider._objects import Object

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_TARGETS = ["Target", "Today", "Limit", "63bd69e", "Met"]
_PACKAGES = ("apache-airflow", "apache-airflow-providers-cncf-kubernetes")


def target(name: str, measured: float, limit: float, first_release: float | None = None) -> Object:
    """It is met if `measured` is at most `limit`. `first_release` is the same figure for 63bd69e."""
    figures = {"measured": measured, "limit": limit, "first_release": first_release}
    rounded = {key: round(value, 3) for key, value in figures.items() if value is not None}
    return {"name": name, **rounded, "met": measured <= limit}


def record(part: str, targets: list[Object], figures: Object) -> bool:
    """Replace what is stored of `part`, and say whether its targets are met."""
    results = json.loads(RESULTS.read_text())
    machine = {"cores": os.cpu_count(), "python": platform.python_version()}
    results["figures"][part] = {"machine": machine | {name: version(name) for name in _PACKAGES}, **figures}
    rows = [each for each in results["targets"] if each["part"] != part]
    rows += [{"part": part, **each} for each in targets]
    results["targets"] = sorted(rows, key=lambda each: list(results["figures"]).index(each["part"]))
    RESULTS.write_text(json.dumps(results, indent=2) + "\n")
    show(_TARGETS, [_row(each) for each in results["targets"]])
    return all(each["met"] for each in targets)


def show(headings: list[str], rows: list[list[str | float | None]]) -> None:
    """Print a table, and write it over the one with these headings in docs/performance.md."""
    head = _line(headings)
    table = head + "|---" * len(headings) + "|\n" + "".join(map(_line, rows))
    print(table)
    page, found = re.subn(rf"{re.escape(head)}(\|.*\n)*", lambda _: table, PAGE.read_text())
    assert found == 1, f"{PAGE} needs one table that starts with {head}"
    PAGE.write_text(page)


def _row(target: Object) -> list[str | float | None]:
    figures = [target.get(key) for key in ("measured", "limit", "first_release")]
    return [target["name"], *figures, "Yes" if target["met"] else "**No**"]


def _line(cells: Iterable[str | float | None]) -> str:
    return f"| {' | '.join(map(_text, cells))} |\n"


def _text(cell: str | float | None) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    return f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"
