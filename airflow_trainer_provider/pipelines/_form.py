"""Turns a fine-tune's arguments into its DAG's params, so that a run can be started from a form."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from airflow.sdk import DAG, Param, XComArg

from airflow_trainer_provider._manifests.arguments import PENDING, declared, model_of
from airflow_trainer_provider._manifests.options import queues_in
from airflow_trainer_provider._manifests.site import Site
from airflow_trainer_provider._steps.data.step import PrepareDataset
from airflow_trainer_provider._steps.deliver.publish import Publish
from airflow_trainer_provider._steps.deliver.tracking import LogMetrics
from airflow_trainer_provider._steps.engines.base import Engine
from airflow_trainer_provider._steps.engines.options import Options
from airflow_trainer_provider._steps.engines.script import SCRIPT
from airflow_trainer_provider._steps.evaluate.step import Evaluate
from airflow_trainer_provider._steps.fetch_model import FetchModel
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines._checking import as_written
from airflow_trainer_provider.pipelines._gate import Conditions
from airflow_trainer_provider.pipelines._outlook import Overruling
from airflow_trainer_provider.pipelines._release import Question
from airflow_trainer_provider.pipelines._setup import MOST_ACCELERATORS, Setup, hardware_for
from airflow_trainer_provider.pipelines._training import with_interval_as_text

# Each argument, and the dataclass that declares it.
_SECTIONS: dict[str, dict[str, type]] = {
    "Model": {"model": FetchModel, "prompt": Evaluate},
    "Data": {
        **dict.fromkeys(("dataset", "validation_split", "columns"), PrepareDataset),
        **dict.fromkeys(("secret", "secret_keys"), Setup),
    },
    "Training": {"force": Setup},
    "Hardware": {**dict.fromkeys(("num_nodes", "pvc", "image"), Setup), "check_fit": Overruling},
    "Publishing": {
        "destination": Publish,
        **dict.fromkeys(("max_validation_loss", "require_improvement"), Conditions),
        "approval": Question,
        "mlflow_uri": LogMetrics,
    },
}
# DAGs were free to have params of these names before they became options.
_YIELDING = (
    *("stage", "chat_template", "chat_template_kwargs", "pref_loss", "pref_beta", "report_to"),
    *("keep_checkpoints", "check_fit", "recompute", "expert_parallel", "context_parallel", "fp8"),
    *("optimizer_offload", "async_save"),
)
_YIELDING_BY_ENGINE = {"megatron": ("method", "lora_rank", "lora_alpha", "options")}
_QUEUE = (
    "The Kueue LocalQueue, or several to try in turn, with commas between. By default, [trainer] queue_name."
)
_KEYWORDS = ("type", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_NUMBER = r"^ *[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)? *$"


def offer(dag: DAG, engine: Engine, given: Mapping[str, Any], *, without: Collection[str]) -> dict[str, Any]:
    """Adds the params, with the given values as their defaults. Returns arguments that read them."""

    def ask(name: str, default: Any, section: str, about: str, **schema: Any) -> Any:
        if isinstance(default, XComArg) or "{{" in str(default) or "{%" in str(default):
            return default  # The DAG has its own way to that value.
        if name == "dataset" and isinstance(default, Mapping):
            return default  # The field holds one address.
        if name in dag.params and name in (*_YIELDING, *_YIELDING_BY_ENGINE.get(engine.name, ())):
            return default
        if name in dag.params:
            raise InvalidInputError(f"The DAG has a param {name} already. Remove it, or set form=False.")
        dag.params[name] = Param(default, about, section=section, **_typed_as_text(schema, default))
        value = f"params.{name}"
        if "object" in schema["type"] or "array" in schema["type"]:
            return f"{{{{ {value} if {value} is string else {value} | tojson if {value} else '' }}}}"
        return f"{{{{ '' if {value} is none else {value} }}}}"

    def ask_for(names: Mapping[str, type], values: Mapping[str, Any], section: str) -> dict[str, Any]:
        asked = {}
        for name, declaring in names.items():
            schema = _schemas(declaring)[name]
            default = values.get(name)
            if default is None:
                default = (
                    "" if schema["default"] is None and schema.get("type") == "string" else schema["default"]
                )
            asked[name] = ask(name, default, section, schema["description"], **_flat(schema, default))
        return asked

    offered = dict(given)
    for section, names in _SECTIONS.items():
        if section == "Training" and engine is not SCRIPT:  # A script declares no options.
            training = with_interval_as_text(given["training"] or {})
            options = [name for name in declared(engine.options) if name not in declared(Options)] + [
                "report_to"
            ]
            offered["training"] = {
                **training,
                **ask_for(dict.fromkeys(options, engine.options), training, section),
            }
        if section == "Hardware":
            offered["site"] = Site(**_offer_site(ask, vars(given["site"] or Site()), engine))
        offered |= ask_for({name: names[name] for name in names if name not in without}, given, section)
    return offered


@cache
def _schemas(declaring: type) -> dict[str, Any]:
    return dict(model_of(declaring).model_json_schema()["properties"])


def _offer_site(ask: Any, site: Mapping[str, Any], engine: Engine) -> dict[str, Any]:
    def field(name: str, key: str, about: str, **schema: Any) -> dict[str, Any]:
        return {key: ask(name, site[key], "Hardware", about, **schema)}

    count = {"type": "integer", "minimum": 1, "maximum": MOST_ACCELERATORS}
    offered = {
        **site,
        **field("hardware", "hardware", "What to train on.", type="string", enum=hardware_for(engine)),
        **field("accelerators_per_node", "accelerators_per_node", "Devices on each node.", **count),
        "queue_name": ask("queue", _as_text(site["queue_name"]), "Hardware", _QUEUE, type=["string", "null"]),
    }
    shared = site["step_resources"] == site["resources"]
    about = "For each pod." if shared else "For each pod that holds devices."
    for name, resource in {"cpus": "cpu", "memory": "memory"}.items():
        if default := site["resources"].get(resource):
            offered["resources"] = {
                **offered["resources"],
                resource: ask(
                    name, default, "Hardware", about, type=["string", "number"], exclusiveMinimum=0
                ),
            }
    return {**offered, "step_resources": offered["resources"]} if shared else offered


def _as_text(queues: Any) -> Any:
    is_list = isinstance(queues, list | tuple) and as_written(queues) is not PENDING
    return ", ".join(queues_in(queues)) if is_list else queues


def _typed_as_text(schema: dict[str, Any], default: Any) -> dict[str, Any]:
    """Gives a number a plain text field, the only one that posts what was typed.

    Airflow's number field drops letters and signs, so that 2e-5 becomes 25. Its field for several types
    parses after each key, so that 0.001 becomes 1. A param gets neither if its first type is "string" and it
    has a list of examples.
    """
    types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    if not {"integer", "number"} & set(types):
        return schema
    if isinstance(default, Mapping):  # A text field could not show it.
        return {**schema, "type": sorted(types, key=lambda kind: kind != "object")}
    only_numbers = {} if {"string", "object"} & set(types) else {"pattern": _NUMBER}
    return {**schema, **only_numbers, "type": list(dict.fromkeys(["string", *types])), "examples": []}


def _flat(schema: Mapping[str, Any], default: Any) -> dict[str, Any]:
    """Airflow's form reads no anyOf, and lets a field stay empty only if its type admits null."""
    choices = schema.get("anyOf", [schema])
    flat = {key: choice[key] for choice in choices for key in _KEYWORDS if key in choice}
    types = [choice["type"] for choice in choices if choice["type"] != "null"]
    if default in (None, "", {}, []):
        types.append("null")
    return {**flat, "type": types if len(types) > 1 else types[0]}
