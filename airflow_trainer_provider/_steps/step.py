"""A step is a value: a frozen dataclass whose fields are its settings, and whose `run` makes its output.

Its fields travel to the pod as JSON. Those declared with `option` are a user's, and Airflow's side builds their
validation and their place in the trigger form from that one declaration.
"""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, Generic, Literal, TypeVar, get_type_hints

from .credentials import STORE_VARIABLES
from .workspace import Workspace

SETTINGS_VARIABLE = "AIRFLOW_TRAINER_SETTINGS"
ADDRESSES = "an hf://, git+https://, s3:// or pvc:// address"
STEPS: dict[str, type["Step[Any]"]] = {}  # By name, of the modules that have been imported.

Outputs = dict[str, Any]
Holds = Literal["little", "no accelerator", "one accelerator", "all nodes"]


class Export(Outputs):
    """A folder at `path` that can be published."""


class Model(Export):
    """A whole Hugging Face model."""


class Dataset(Outputs):
    """Prepared rows: train.jsonl and validation.jsonl."""


class Checkpoint(Outputs):
    """Weights in an engine's own format."""


class Metrics(Outputs):
    """What was measured of the `tuned` model, and of the `base` that it is compared with."""


@dataclass(frozen=True)
class Needs:
    image: Literal["engine", "tools"] = "engine"
    holds: Holds = "no accelerator"
    credentials: tuple[str, ...] = ()  # The variables that it gets from the pipeline's Secret.


NEXT_JOB = "next_job"


def next_job(accelerators: int, **settings: Any) -> Outputs:
    """The outputs of a step that goes on in its task's next job: one pod, with these settings changed."""
    return {NEXT_JOB: {"accelerators": accelerators, "settings": settings}}


MOVING_FILES = Needs("tools", "little", STORE_VARIABLES)


def option(
    default: Any = MISSING,
    about: str = "",
    *,
    called: str = "",
    check: Callable[[Any], object] | None = None,
    **bounds: Any,
) -> Any:
    """`called` is the user's name for it, if not the field's. `check` raises BadInput. `bounds` are pydantic's."""
    metadata = {"about": about, "called": called, "check": check, "bounds": bounds}
    if isinstance(default, (dict, list)):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


Output = TypeVar("Output", bound=Outputs)


@dataclass(frozen=True, kw_only=True)
class Step(Generic[Output]):
    """A subclass that can run has a name: `class Publish(Step[Outputs], name="publish")`."""

    step_name: ClassVar[str]
    needs: ClassVar[Needs] = Needs()
    # Its task's next job may start while this one still runs. Not so for a step that acts outside its own output.
    fenced: ClassVar[bool] = True

    def __init_subclass__(cls, name: str = "") -> None:
        super().__init_subclass__()
        if name:
            cls.step_name, STEPS[name] = name, cls

    def run(self, workspace: Workspace) -> Output:
        raise NotImplementedError

    def credentials(self) -> tuple[str, ...]:
        return self.needs.credentials

    @classmethod
    def settings_from(cls, earlier: Mapping[str, Outputs]) -> dict[str, Any]:
        """Given the outputs of earlier steps. Each stands for the path that it wrote."""
        return cls.own({name: outputs.get("path") for name, outputs in earlier.items()})

    @classmethod
    def own(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the values that are settings of this step."""
        return {each.name: values[each.name] for each in fields(cls) if each.name in values}

    @classmethod
    def makes(cls) -> type[Outputs]:
        kind: type[Outputs] = get_type_hints(cls.run)["return"]
        return kind
