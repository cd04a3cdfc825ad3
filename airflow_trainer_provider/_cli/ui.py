"""`airflow-trainer ui`."""

from pathlib import Path
from typing import Annotated

import typer


def ui(
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. With 0, any free one.")] = 8080,
    home: Annotated[Path, typer.Option(help="The folder for Airflow's files and the models.")] = Path(
        "out/ui"
    ),
    dags: Annotated[
        Path | None, typer.Option(help="The folder with your own DAGs. By default, dags in --home.")
    ] = None,
) -> None:
    """Start Airflow on this machine, with your DAGs and the shipped ones on the local backend."""
    from airflow_trainer_provider._cli.ui_run import run_ui

    run_ui(home.expanduser().resolve(), port, dags.expanduser().resolve() if dags else None)
