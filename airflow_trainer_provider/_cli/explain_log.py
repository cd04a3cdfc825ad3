"""`airflow-trainer explain --log`."""

import json
from collections import defaultdict, deque
from pathlib import Path

import typer

from airflow_trainer_provider._cli.saved_log import read_log
from airflow_trainer_provider._lifecycle.curve import TrainingProgress
from airflow_trainer_provider._lifecycle.diagnosis import advise
from airflow_trainer_provider._lifecycle.progress_parsing import Reader
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._steps.faults import Finding, find_fault

_SEARCHED_LINES = 100_000  # At the end of each pod's log.


def explain_log(file: Path, *, as_json: bool) -> None:
    tails: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=_SEARCHED_LINES))
    readers: dict[tuple[str, str], Reader] = defaultdict(Reader)
    trainings: dict[tuple[str, str], TrainingProgress] = defaultdict(TrainingProgress)
    for pod, rank, text in read_log(file):
        # A task's log has its ranks in the order of time, so one's progress shows that another's error is past.
        tails[pod].append(f"[node{rank}]:{text}" if rank else text)
        if reading := readers[pod, rank].read(text):
            trainings[pod, rank].add(reading, "", 0)

    if not tails:
        typer.echo(f"note: {file} is empty.", err=True)
    findings = {pod: finding for pod, tail in tails.items() if (finding := find_fault(tail))}
    pod = min(findings, key=lambda pod: findings[pod].blame, default="")
    finding = findings.get(pod)
    progress = max(
        map(_progress, trainings.values()),
        key=lambda each: (each["points"], each["not_finite"], each["fraction"] or 0),
        default=_progress(TrainingProgress()),
    )
    answer = {
        "cause": finding and finding.fault,
        "error": finding and finding.line,
        "advice": finding and advise(finding),
        "progress": progress,
    }
    typer.echo(json.dumps(answer, indent=2) if as_json else _describe(finding, pod, progress))


def _progress(training: TrainingProgress) -> Object:
    points = len(training.curves["loss"].points) if "loss" in training.curves else 0
    return {"points": points, "fraction": training.fraction, "not_finite": training.not_finite}


def _describe(finding: Finding | None, pod: str, progress: Object) -> str:
    fraction, points, not_finite = progress["fraction"], progress["points"], progress["not_finite"]
    parts = (
        fraction is not None and f"{int(fraction * 100 + 1e-9)}% done",
        points and f"{points} points of loss",
        not_finite and f"{not_finite} losses that are NaN or infinite",
    )
    facts = {
        "error": finding and finding.line,
        "pod": pod,
        "rank": finding and finding.rank is not None and str(finding.rank),
        "progress": ", ".join(part for part in parts if part) or "none in a format that is known",
    }
    headline = (
        f"{finding.fault}: {advise(finding)}" if finding else "The log shows no error that ended training."
    )
    return "\n".join([headline, *(f"  {key + ':':<10}{value}" for key, value in facts.items() if value)])
