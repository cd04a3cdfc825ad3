"""The base of a pipeline's tasks that need no pod."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from airflow.sdk import BaseOperator, Context

from airflow_trainer_provider._airflow.arguments import spending_no_retries
from airflow_trainer_provider._airflow.failures import NotesFailures
from airflow_trainer_provider._manifests.arguments import read
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider.pipelines._checking import Checked, See, as_rendered, seen
from airflow_trainer_provider.pipelines._results import outputs_of


class WorkerTask(NotesFailures, Checked, BaseOperator):
    template_fields: Sequence[str] = ("arguments", "inputs")
    declares: ClassVar[type]  # The dataclass of its options.

    def __init__(self, *, arguments: Mapping[str, Any], inputs: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.arguments = arguments
        self.inputs = inputs

    def check(self, see: See) -> Any:
        return read(self.declares, seen(self.arguments, see))

    def execute(self, context: Context) -> Any:
        with spending_no_retries():
            return self.act(context, self.check(as_rendered))

    def act(self, context: Context, given: Any) -> Any:
        raise NotImplementedError

    def outputs(self, name: str) -> Object:
        return outputs_of(name, self.inputs[name]) if name in self.inputs else {}
