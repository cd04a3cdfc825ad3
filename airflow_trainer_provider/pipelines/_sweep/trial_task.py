"""One trial in one round: a TrainJob that notes how it ended, since a task that fails returns nothing."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from airflow_trainer_provider._airflow.arguments import spending_no_retries
from airflow_trainer_provider._airflow.compat import (
    AirflowFailException,
    AirflowRescheduleException,
    AirflowTaskTimeout,
    redact,
)
from airflow_trainer_provider._airflow.failures import NotesFailures
from airflow_trainer_provider._manifests.structure import content_hash
from airflow_trainer_provider._objects import Object, dig
from airflow_trainer_provider._steps.trial import Trial as Scored
from airflow_trainer_provider._sweeps.history import TRIAL_XCOM
from airflow_trainer_provider._sweeps.space import label
from airflow_trainer_provider._sweeps.trials import Result, Trial, read_score
from airflow_trainer_provider.operators import TrainJobOperator
from airflow_trainer_provider.pipelines._step import StepOperator
from airflow_trainer_provider.pipelines._turns import Turn

if TYPE_CHECKING:
    from airflow.sdk import Context

    _Operator = TrainJobOperator
else:
    _Operator = NotesFailures  # So that the tab also learns of a score that is refused.

LABEL_TEMPLATE = "{{ trial.label }}"
_LABEL_LENGTH = 250  # Airflow's column.
_ERROR_LENGTH = 500
# A stored key covers these, in this order. An argument added since counts only when it is set.
_FIRST_ARGUMENTS = (
    *("manifest", "runtime", "name", "image", "command", "args", "env", "secret_env", "num_nodes"),
    *("num_proc_per_node", "resources_per_node", "queue_name", "priority_class", "pvcs", "node_selector"),
    *("tolerations", "service_account", "image_pull_secrets", "dataset_initializer", "model_initializer"),
    *("labels", "annotations", "namespace", "kubernetes_conn_id"),
)


class _Scoring(_Operator):
    """What makes a task a trial. Its templates know `trial`."""

    planned: Object  # One item of a plan. It is no template field, so its values stay text.
    metric: str

    @property
    def trial(self) -> Trial:
        return Trial.from_dict(self.planned)

    def execute(self, context: "Context") -> Object:
        if earlier := self._earlier_result(context):
            return self._repeat(context, earlier)
        self._note(context, self._result(context))  # So that a later plan learns of a try that was killed.
        with self._noting_failure(context):
            return self._score(context, super().execute(context))

    def resume_execution(self, next_method: str, next_kwargs: Object | None, context: "Context") -> Any:
        with self._noting_failure(context):
            return self._score(context, super().resume_execution(next_method, next_kwargs, context))

    def _score(self, context: "Context", job: Object) -> Object:
        with spending_no_retries():
            score, step = read_score(self.trial, job["outputs"], self.metric)
        self.log.info("Trial %d has a %s of %.6g.", self.trial.number, self.metric, score)
        self._note(context, replace(self._result(context), score=score, step=step, job=job))
        return job

    def _do_render_template_fields(
        self, parent: Any, template_fields: Iterable[str], context: Any, *args: Any, **kwargs: Any
    ) -> None:
        trial = self.trial
        context["trial"] = SimpleNamespace(
            number=trial.number,
            values=trial.values,
            stop_at_step=trial.stop_at_step,
            name=f"{trial.sweep}-{trial.number}",
            label=f"{trial.number}: {label(trial.values)}"[:_LABEL_LENGTH],
        )
        with self._noting_failure(context):
            super()._do_render_template_fields(parent, template_fields, context, *args, **kwargs)

    def _arguments(self) -> Object:
        return super()._arguments() | {"trial": [self.trial.values, self.trial.stop_at_step]}

    def _job_key(self) -> str:
        """Stands for everything that the job is given. It is stored."""
        raise NotImplementedError

    def _earlier_result(self, context: "Context") -> Result | None:
        """Only on the first try since the plan ran: on a later one, somebody cleared this very trial."""
        if context["ti"].try_number != self.planned.get("repeat_on_try"):
            return None
        earlier = Result.from_dict(self.planned["earlier"])
        return earlier if earlier.job_key == self._job_key() else None

    def _repeat(self, context: "Context", earlier: Result) -> Object:
        self.log.info(
            "Nothing has changed for this trial, so it keeps its result. To train it, clear it alone."
        )
        now = self._result(context)
        self._note(context, earlier.repeated(now.map_index, now.try_number))
        if earlier.error:
            raise AirflowFailException(earlier.error)
        return earlier.job

    @contextmanager
    def _noting_failure(self, context: "Context") -> Iterator[None]:
        try:
            yield
        except AirflowRescheduleException:
            raise
        except (Exception, AirflowTaskTimeout) as error:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            if isinstance(error, AirflowTaskTimeout):
                cause = (
                    "It did not finish within the task's execution_timeout. Raise it if a trial needs longer."
                )
            self._note(context, replace(self._result(context), error=str(redact(cause))[:_ERROR_LENGTH]))
            raise

    def _result(self, context: "Context") -> Result:
        ti: Any = context["ti"]
        return Result(self.trial, ti.task_id, ti.map_index, ti.try_number, str(ti.id), self._job_key())

    def _note(self, context: "Context", result: Result) -> None:
        context["ti"].xcom_push(TRIAL_XCOM, result.to_dict())


class JobTrial(_Scoring, TrainJobOperator):
    def __init__(self, *, planned: Object, metric: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.planned = planned
        self.metric = metric

    def _job_key(self) -> str:
        given = {name: getattr(self, name) for name in TrainJobOperator.template_fields}
        given["files"] = self._digest(self._own_files)
        first = [repr(given.pop(name)) for name in _FIRST_ARGUMENTS]
        return content_hash(
            first + [f"{name}={value!r}" for name, value in given.items() if value is not None]
        )


class StepTrial(_Scoring, StepOperator):
    """:param finetune: The sweep's argument of that name, with its image and site, which only the key reads."""

    template_fields: Sequence[str] = ("finetune", *StepOperator.template_fields)
    _turn = Turn(looks=True)  # A mapped task cannot have a lookup task of its own.

    def __init__(self, *, planned: Object, metric: str, finetune: Object, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.planned = planned
        self.metric = metric
        self.finetune = finetune

    def _training(self) -> Object:
        return {**(self.training or {}), **self.trial.values, "stop_at_step": self.trial.stop_at_step}

    def _job_key(self) -> str:
        # A path names its content, except for a model in the user's own folder, which has a fingerprint.
        made = {
            name: [dig(result, "outputs", key) for key in ("path", "fingerprint")]
            for name, result in (self.work.step.own(self.inputs) | Scored.own(self.inputs)).items()
        }
        return content_hash([repr(self.finetune), made])
