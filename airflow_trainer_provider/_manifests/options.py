"""The arguments that describe a job."""

import ast
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo, model_validator

from airflow_trainer_provider._manifests import coerce, quantities
from airflow_trainer_provider._manifests.findings import raise_errors, shown, suggestion
from airflow_trainer_provider._manifests.names import DNS_SUBDOMAIN, LABEL_VALUE
from airflow_trainer_provider._manifests.structure import present
from airflow_trainer_provider._objects import PREFIX, PRIORITY_LABEL, QUEUE_LABEL, Object
from airflow_trainer_provider.exceptions import InvalidInputError

Model = TypeVar("Model", bound=BaseModel)


def typed(value: Any, kind: str, name: str) -> Any:
    """An argument as the type `kind` of fields.py, so that it is read just as it would be in a manifest."""
    conformed, findings = coerce.conform(value, kind, name)
    raise_errors(findings, lambda _: "Invalid argument")
    return conformed


def read_as(kind: str, reshape: Any = lambda value: value) -> BeforeValidator:
    def validate(value: Any, info: ValidationInfo) -> Any:
        return typed(reshape(value), kind, str(info.field_name))

    return BeforeValidator(validate)


def _words(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError(
            'must be a list, such as ["python", "train.py"], or ["bash", "-c", "..."] for a script'
        )
    return value


def _variables(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [{"name": name, "value": item} for name, item in value.items()]
    return value


def _secret_keys(value: Any) -> Any:
    def reference(variable: str, item: Any) -> Any:
        if not isinstance(item, str):
            return item
        name, _, key = item.partition("/")
        if not name or not key or "/" in key:
            # The value is not shown: it may be the secret itself.
            raise ValueError(f'{variable} must name a Secret and a key in it, as "secret-name/key"')
        return {"name": name, "key": key}

    return (
        {name: reference(name, item) for name, item in value.items()} if isinstance(value, Mapping) else value
    )


def _secret_names(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [each.get("name") if isinstance(each, Mapping) else each for each in value]
    return [value] if isinstance(value, str) else value


def _resources(value: Any, info: ValidationInfo) -> Any:
    name = str(info.field_name)
    if isinstance(value, Mapping) and value.keys() & {"requests", "limits", "claims"}:
        return typed(value, "Resources", name)
    if isinstance(value, Mapping):
        value = {resource: amount for resource, amount in value.items() if amount != ""}
    flat = typed(value, "{quantity}", name)
    return present(requests=flat, limits=dict(flat))


def _mounts(value: Any, info: ValidationInfo) -> dict[str, str]:
    mounts = typed(value, "{id}", str(info.field_name))
    claims = list(mounts.values())
    for path, claim in mounts.items():
        if not path.startswith("/") or not claim:
            raise ValueError(
                f'maps a mount path to a claim, like {{"/mnt/models": "models"}}, not {shown(path)}'
            )
        if claims.count(claim) > 1:
            raise ValueError(f"mounts {shown(claim)} twice. Mount it once, or use subPath in a manifest")
    return {posixpath.normpath(path): claim for path, claim in mounts.items()}


def _own_keys(value: Any) -> Any:
    if isinstance(value, Mapping) and any(str(key).startswith(f"{PREFIX}/") for key in value):
        raise ValueError(f"keys under {PREFIX}/ are reserved. Use a prefix of your own")
    return value


def _runtime(value: Any) -> Any:
    if not isinstance(value, str | Mapping):
        raise ValueError("must be a name, the output of TrainingRuntimeOperator, or a runtime manifest")
    return value


def _processes(value: Any) -> Any:
    if (number := typed(value, "intstr", "num_proc_per_node")) in ("auto", "cpu", "gpu"):
        return number
    if isinstance(number, str):
        raise ValueError(f"must be a whole number, not {shown(value)}")
    return number


def _is_queue_name(name: str) -> bool:
    return bool(DNS_SUBDOMAIN.fullmatch(name) and LABEL_VALUE.fullmatch(name))


def _queues(value: Any) -> Any:
    """A template or a form gives several as text: in brackets, or with commas between them."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "(")):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value.strip())
    elif isinstance(value, str) and "," in value:
        value = [name.strip() for name in value.split(",")]
    if not isinstance(value, list | tuple):
        return typed(value, "id", "queue_name")
    if not value:
        raise ValueError("is an empty list. Name the queues to try in turn, or give None for no queue")
    names = [typed(name, "id", f"queue_name[{index}]") for index, name in enumerate(value)]
    for name in names:
        # Now, as Kubernetes would not see a later one until the job had waited in those before it.
        if not (name and _is_queue_name(name)):
            raise ValueError(
                f"{shown(name)} cannot be a LocalQueue's name. Correct it, or take it off the list"
            )
        if names.count(name) > 1:
            raise ValueError(f"lists {shown(name)} twice. Name each queue once")
    return names


Name = Annotated[str | None, read_as("id")]
Initializer = Annotated[
    Object | None, read_as("Initializer", lambda v: {"storageUri": v} if isinstance(v, str) else v)
]
Words = Annotated[list[str] | None, read_as("[text]", _words)]
Resources = Annotated[Object, BeforeValidator(_resources)]


class Arguments(BaseModel):
    """Arguments that may have come through a template, where None and "" both mean unset."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        for name in values:
            if name not in cls.model_fields:
                raise ValueError(f"{name}: unknown. {suggestion(str(name), cls.model_fields)}")
        return {name: value for name, value in values.items() if value not in (None, "")}


class JobOptions(Arguments):
    """After validation, each field has the shape that Kubernetes gives it."""

    runtime: Annotated[str | Object | None, BeforeValidator(_runtime)] = None
    name: Name = None
    image: Name = None
    command: Words = None
    args: Words = None
    env: Annotated[list[Object], read_as("[Env]", _variables)] = []
    secret_env: Annotated[dict[str, Object], read_as("{KeyRef}", _secret_keys)] = {}
    num_nodes: Annotated[int | None, read_as("int")] = None
    num_proc_per_node: Annotated[int | str | None, BeforeValidator(_processes)] = None
    resources_per_node: Resources = {}
    queue_name: Annotated[str | list[str] | None, BeforeValidator(_queues)] = None
    priority_class: Name = None
    pvcs: Annotated[dict[str, str], BeforeValidator(_mounts)] = {}
    node_selector: Annotated[dict[str, str], read_as("{id}")] = {}
    tolerations: Annotated[list[Object], read_as("[Toleration]")] = []
    service_account: Name = None
    image_pull_secrets: Annotated[list[str], read_as("[id]", _secret_names)] = []
    dataset_initializer: Initializer = None
    model_initializer: Initializer = None
    labels: Annotated[dict[str, str], read_as("{id}", _own_keys)] = {}
    annotations: Annotated[dict[str, str], read_as("{text}", _own_keys)] = {}
    files: dict[str, bytes] = {}

    @model_validator(mode="after")
    def _one_source_each(self) -> "JobOptions":
        for variable in self.env:
            if variable["name"] in self.secret_env:
                raise ValueError(f"{variable['name']} is in both env and secret_env. Keep one of them")
        return self

    def variables(self) -> list[Object]:
        """Secrets come first, so that a value can refer to one as $(NAME)."""
        secrets = [
            {"name": name, "valueFrom": {"secretKeyRef": ref}} for name, ref in self.secret_env.items()
        ]
        return secrets + self.env

    @property
    def queues(self) -> list[str]:
        """Those to try in turn."""
        return [self.queue_name] if isinstance(self.queue_name, str) else self.queue_name or []

    def metadata(self) -> Object:
        kueue = present(**{QUEUE_LABEL: next(iter(self.queues), None), PRIORITY_LABEL: self.priority_class})
        return present(name=self.name, labels=self.labels | kueue, annotations=self.annotations)


def parse_options(values: Mapping[str, Any]) -> JobOptions:
    return parse_arguments(JobOptions, values)


def queues_in(*choices: Any) -> list[str]:
    """The queues of the first `queue_name` that is set."""
    return next(filter(None, (parse_options({"queue_name": each}).queues for each in choices)), [])


def one_queue(text: str, source: str) -> str:
    """The name that a setting gives, or "" if it is empty."""
    if (name := text.strip()) and not _is_queue_name(name):
        raise InvalidInputError(f"{source} is {shown(name)}. Give it the name of one LocalQueue.")
    return name


def parse_arguments(model: type[Model], values: Mapping[str, Any]) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as invalid:
        lines = []
        for problem in invalid.errors():
            name = ".".join(map(str, problem["loc"]))
            message = problem["msg"].removeprefix("Value error, ")
            message += "" if message.endswith((".", "?")) else "."
            lines.append(": ".join(filter(None, ("Invalid argument", name, message))))
        raise InvalidInputError("\n".join(lines)) from None


def layered(top: JobOptions, under: JobOptions) -> JobOptions:
    """Dicts and lists add up, but for a command. Where both set the same thing, `top` wins."""
    # A pipeline offers every credential from its Secret, in case it is there. One that is named is meant.
    named = {each["name"] for each in under.env} | under.secret_env.keys()
    secret_env = {
        name: key for name, key in top.secret_env.items() if not (key.get("optional") and name in named)
    }
    taken = {each["name"] for each in top.env} | secret_env.keys()
    merged: dict[str, Any] = {
        "env": [each for each in under.env if each["name"] not in taken] + top.env,
        "secret_env": {name: key for name, key in under.secret_env.items() if name not in taken} | secret_env,
        "resources_per_node": quantities.complete(under.resources_per_node, top.resources_per_node),
    }
    for name in JobOptions.model_fields.keys() - merged.keys():
        default, own = getattr(under, name), getattr(top, name)
        if name in ("tolerations", "image_pull_secrets"):
            merged[name] = own + [each for each in default if each not in own]
        elif name in ("pvcs", "node_selector", "labels", "annotations", "files"):
            merged[name] = default | own
        else:
            merged[name] = default if own is None else own
    return top.model_copy(update=merged)
