"""benchmarks/results.json, in which each benchmark keeps its own targets and figures, and its table in the docs."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from airflow_trainer_provider._objects import Object

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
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
    PAGE.write_text(with_table(PAGE.read_text(), results["targets"]))
    print(table(targets))
    return all(each["met"] for each in targets)


def with_table(page: str, targets: list[Object]) -> str:
    return re.sub(r"(?m)^\| Target \| Today \|.*\n(\|.*\n)*", lambda _: table(targets), page)


def table(targets: list[Object]) -> str:
    rows = [["Target", "Today", "Limit", "63bd69e", "Met"], ["---"] * 5]
    for each in targets:
        figures = (_number(each.get(key)) for key in ("measured", "limit", "first_release"))
        rows.append([each["name"], *figures, "Yes" if each["met"] else "**No**"])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
