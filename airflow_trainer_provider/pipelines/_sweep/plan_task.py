"""The tasks that say which trials a round runs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator

from airflow_trainer_provider._airflow.arguments import spending_no_retries
from airflow_trainer_provider._airflow.compat import AirflowSkipException, conf
from airflow_trainer_provider._airflow.failures import NotesFailures
from airflow_trainer_provider._manifests.arguments import from_text
from airflow_trainer_provider._manifests.options import parse_arguments
from airflow_trainer_provider._manifests.structure import content_hash
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._steps.engines.base import Engine
from airflow_trainer_provider._sweeps.history import SEARCH_XCOM, RoundIds
from airflow_trainer_provider._sweeps.rounds import plan_round
from airflow_trainer_provider._sweeps.search import Search
from airflow_trainer_provider._sweeps.space import label
from airflow_trainer_provider._sweeps.trials import Trial
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines._checking import Checked, See, as_rendered
from airflow_trainer_provider.pipelines._setup import read_setup, read_training
from airflow_trainer_provider.pipelines._sweep.engine_checks import check_engine
from airflow_trainer_provider.pipelines._sweep.history import noted_results, read_history

if TYPE_CHECKING:
    from airflow.sdk import Context


class FirstPlanOperator(NotesFailures, Checked, BaseOperator):
    """Checks the whole sweep before any job is made, and keeps its settings for the later tasks.

    :param search: The arguments of `Search`, still with their templates.
    :param plan: If the trials are an `engine`'s, their `setup`, `training` and `validation_split`.
    """

    template_fields: Sequence[str] = ("search", "plan")

    def __init__(
        self,
        *,
        search: Mapping[str, Any],
        plan: Mapping[str, Any] | None = None,
        engine: Engine | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.search = search
        self.plan = plan
        self.engine = engine

    def check(self, see: See) -> None:
        if self.plan and from_text(see(self.plan["validation_split"])) == 0:
            raise InvalidInputError(
                "Trials are scored on the validation split. Set validation_split above 0."
            )

    def execute(self, context: "Context") -> list[Object]:
        sweep = content_hash(str(context["ti"].id))
        with spending_no_retries():
            search = parse_arguments(Search, self.search)
            if search.new_trials(0) > (most := conf.getint("core", "max_map_length", fallback=1024)):
                raise InvalidInputError(
                    f"The sweep has {search.new_trials(0)} trials in a round, and this Airflow maps a task at "
                    f"most {most} times. Run fewer, or raise [core] max_map_length."
                )
            trials = plan_round(search, sweep, [])
            self.check(as_rendered)
            self.check_later_tasks(context)
            if self.plan and self.engine:
                setup, training = read_setup(self.plan["setup"], as_rendered), self.plan["training"] or {}
                read_training(self.engine, training, as_rendered)
                check_engine(self.engine, setup, training, search, trials)
        context["ti"].xcom_push(SEARCH_XCOM, {"format": 1, "sweep": sweep, "search": search.model_dump()})
        _announce(self, trials)
        return [trial.to_dict() for trial in trials]


class NextPlanOperator(NotesFailures, BaseOperator):
    """Plans the last of `rounds` from those before it, or skips it.

    Clearing a trial clears every later round too, and a task loses its XCom as it starts. So a plan that
    runs again hands each trial the result that it already had, for that one try to repeat.
    """

    def __init__(self, *, rounds: Sequence[RoundIds], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rounds = rounds

    def execute(self, context: "Context") -> list[Object]:
        with spending_no_retries():
            sweep, search, past = read_history(context["ti"], self.rounds[:-1])
            noted = noted_results(context["ti"], self.rounds[-1].trials)
            trials = plan_round(search, sweep, past, [result.trial for result in noted.values()])
        if not trials:
            raise AirflowSkipException("The sweep has no trial left for this round.")
        _announce(self, trials)
        ended = {each.trial.number: each for each in noted.values() if each.has_ended}
        planned = [trial.to_dict() for trial in trials]
        for index, trial in enumerate(trials):
            if (earlier := ended.get(trial.number)) and earlier.trial == trial:
                next_try = noted[index].try_number + 1 if index in noted else 1
                planned[index] |= {"earlier": earlier.to_dict(), "repeat_on_try": next_try}
        return planned


def _announce(task: BaseOperator, trials: Sequence[Trial]) -> None:
    for trial in trials:
        until = f"step {trial.stop_at_step}" if trial.stop_at_step else "the end"
        task.log.info("Trial %d trains to %s: %s", trial.number, until, label(trial.values))
