"""The DAGs that `ui` lists: the user's own, and the shipped ones that can run on the local backend."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from airflow_trainer_provider._cli.own_airflow import shipped_dags
from airflow_trainer_provider.exceptions import InvalidInputError

_NOT_LOCAL = ("examples", "mindspeed_finetune.py")  # These need Kueue, and Ascend NPUs.
_IGNORE = ".airflowignore"
_LOOK_SECONDS = 2


@dataclass(frozen=True)
class DagFolders:
    own: Path
    shipped: Path  # A copy, made at each start.

    @classmethod
    def of(cls, home: Path, own: Path | None) -> Self:
        folders = cls(own or home / "dags", home / "shipped-dags")
        if own and not own.is_dir():
            raise InvalidInputError(f"--dags {own} is not a folder. Create it, or name another.")
        if home.is_relative_to(folders.own):
            raise InvalidInputError(
                f"--dags {own} holds Airflow's own files, in {home}. Name a folder that has only your DAGs."
            )
        if folders.own.is_relative_to(folders.shipped):
            raise InvalidInputError(f"--dags {own} is replaced at each start. Copy what you want elsewhere.")
        return folders

    def prepare(self) -> None:
        self.own.mkdir(exist_ok=True)
        shutil.rmtree(self.shipped, ignore_errors=True)
        left_out = shutil.ignore_patterns("__pycache__", *_NOT_LOCAL)
        shutil.copytree(shipped_dags(), self.shipped, ignore=left_out, copy_function=shutil.copyfile)
        self.hide_shipped()

    def hide_shipped(self) -> None:
        """A file of the user's takes the place of a shipped one of its name, as their DAGs' ids would clash."""
        taken = [file.name for file in sorted(self.shipped.glob("*.py")) if (self.own / file.name).exists()]
        text = (shipped_dags() / _IGNORE).read_text() + "".join(f"\n{name}" for name in taken)
        if (file := self.shipped / _IGNORE).read_text() != text:
            file.write_text(text)

    def variables(self) -> dict[str, str]:
        bundles = [
            {
                "name": name,
                "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle",
                "kwargs": {"path": str(folder)},
            }
            # The first is Airflow's default name, by which earlier runs know the shipped DAGs.
            for name, folder in {"dags-folder": self.shipped, "your-dags": self.own}.items()
        ]
        return {
            "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST": json.dumps(bundles),
            "AIRFLOW__DAG_PROCESSOR__BUNDLE_REFRESH_CHECK_INTERVAL": str(_LOOK_SECONDS),
            "AIRFLOW__DAG_PROCESSOR__REFRESH_INTERVAL": str(_LOOK_SECONDS),
            # For a file that has not changed. Training needs the CPU more.
            "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "300",
        }
