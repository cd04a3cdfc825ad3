import json
from importlib import import_module, resources
from importlib.metadata import entry_points

import jsonschema

from airflow_trainer_provider._provider_info import get_provider_info
from airflow_trainer_provider.operators import TrainJobOperator


def test_the_metadata_fits_airflows_schema_and_names_what_exists():
    info = get_provider_info()
    jsonschema.validate(
        info, json.loads((resources.files("airflow") / "provider_info.schema.json").read_text())
    )
    for kind in ("operators", "sensors", "triggers"):
        assert import_module(info[kind][0]["python-modules"][0]).__all__
    links = [type(link) for link in TrainJobOperator.operator_extra_links]
    assert info["extra-links"] == [f"{link.__module__}.{link.__name__}" for link in links]


def test_the_plugin_puts_a_tab_on_tasks_and_on_runs_and_a_page_in_the_menu():
    (entry,) = entry_points(group="airflow.plugins", name="trainer")
    assert [view["destination"] for view in entry.load().external_views] == [
        "task_instance",
        "dag_run",
        "nav",
    ]
