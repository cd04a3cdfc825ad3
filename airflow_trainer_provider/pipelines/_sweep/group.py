"""The task group that searches for the best hyperparameters."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import BaseOperator, TaskGroup, XComArg

from airflow_trainer_provider._manifests.findings import shown, suggestion
from airflow_trainer_provider._manifests.site import Site
from airflow_trainer_provider._manifests.structure import content_hash, present
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._steps.evaluate.scores import RANKING_STAGES, WIN_RATE
from airflow_trainer_provider._steps.leaderboard import SaveLeaderboard
from airflow_trainer_provider._steps.step import Checkpoint
from airflow_trainer_provider._steps.trial import Trial
from airflow_trainer_provider._stored import dump
from airflow_trainer_provider._sweeps.history import RoundIds, round_ids
from airflow_trainer_provider._sweeps.search import MAX_ROUNDS, MAX_TRIALS
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines._finetune import begin, evaluates, measure, refuse_without_scores
from airflow_trainer_provider.pipelines._pipeline import PYTHON_IMAGE, Pipeline
from airflow_trainer_provider.pipelines._request import Work
from airflow_trainer_provider.pipelines._script import Script
from airflow_trainer_provider.pipelines._sweep.leaderboard_task import LeaderboardOperator
from airflow_trainer_provider.pipelines._sweep.plan_task import FirstPlanOperator, NextPlanOperator
from airflow_trainer_provider.pipelines._sweep.trial_task import LABEL_TEMPLATE, JobTrial, StepTrial
from airflow_trainer_provider.pipelines._tasks import checked, find_engine
from airflow_trainer_provider.pipelines._training import (
    stage_of,
    with_chat_template_quoted,
    with_interval_as_text,
)

_DEFAULT_ROUNDS = 4
_ENGINE_METRICS = (("validation_loss", "min"), (WIN_RATE, "max"))
_FINETUNE = (
    *("engine", "model", "dataset", "pvc", "site", "training", "num_nodes", "image", "secret", "secret_keys"),
    *("validation_split", "columns", "evaluation_rows", "prompt", "force"),
    *("evaluation_accelerators", "evaluate", "check_fit"),
)
_NOT_IN_KEY = ("engine", "image", "site", "evaluate", "check_fit")
# What the job that writes the CSV has in common with a plain trial.
_WHERE = ("kubernetes_conn_id", "backend", "namespace", "queue_name", "service_account", "image_pull_secrets")


def sweep(
    *,
    space: Mapping[str, Any] | str,
    finetune: Mapping[str, Any] | None = None,
    job: Mapping[str, Any] | None = None,
    search: str = "grid",
    trials: int | str | None = None,
    seed: int | str = 0,
    rungs: Sequence[int] | str = (),
    keep_one_in: int | str = 3,
    rounds: int | None = None,
    max_in_flight: int = 4,
    metric: str = "validation_loss",
    mode: str = "min",
    csv_pvc: str | None = None,
    csv_image: str = PYTHON_IMAGE,
    group_id: str = "sweep",
    default_args: Mapping[str, Any] | None = None,
) -> TaskGroup:
    """Train with many values, rank the trials, and for an engine export the best. See docs/sweeps.md.

    Values from `space` to `keep_one_in` may be Jinja templates, or hold them.

    :param space: For each name a list of values, or a range: `{"min", "max", "log", "integer"}`.
    :param finetune: The arguments of `finetune`, whose `training` options the space's values replace.
    :param job: Or those of `TrainJobOperator`. Its templates know `trial`, and it reports `metric`.
    :param search: "grid", "random" or "tpe".
    :param trials: How many a random or TPE search runs. A grid runs all of its own.
    :param rungs: The steps at which the trials are scored, and all but one in `keep_one_in` end.
    :param rounds: How many rounds the DAG has: TPE uses all, and halving one more than it has rungs.
    :param max_in_flight: How many trials of one run may be queued or training at once.
    :param mode: Whether the best `metric` is the "min" or the "max".
    :param csv_pvc: For a `job`, the claim that the leaderboard is written on, by a pod of `csv_image`.
    :param default_args: For every task: `retries`, `deferrable`, `run_timeout` and the like.
    """
    if rounds is None:
        known = search in ("grid", "random") and not isinstance(rungs, str)
        rounds = len(rungs) + 1 if known else _DEFAULT_ROUNDS
    _check_count("rounds", rounds, MAX_ROUNDS)
    _check_count("max_in_flight", max_in_flight, MAX_TRIALS)
    if (finetune is None) == (job is None):
        raise InvalidInputError(
            "A sweep trains with either finetune={...} or job={...}. Give it one of them."
        )
    if finetune is not None and ((metric, mode) not in _ENGINE_METRICS or csv_pvc):
        raise InvalidInputError(
            "An engine's trials are ranked by validation_loss or by the highest win_rate, on its own pvc. "
            "Drop metric, mode and csv_pvc."
        )
    has_stages = finetune and not isinstance(finetune.get("engine"), Script)
    if finetune and has_stages and stage_of(finetune.get("training")) in RANKING_STAGES:
        metric, mode = WIN_RATE, "max"
    if job and not job.get("wait", True):
        raise InvalidInputError("A trial is scored when its job ends. Drop wait=False.")
    settings = {
        "space": with_interval_as_text(space),
        "search": search,
        "trials": trials,
        "seed": seed,
        "rungs": rungs,
        "keep_one_in": keep_one_in,
        "rounds": rounds,
        "metric": metric,
        "mode": mode,
    }
    each_trial = {
        "metric": metric,
        "max_active_tis_per_dagrun": max_in_flight,
        "map_index_template": LABEL_TEMPLATE,
    }
    defaults: Any = dict(default_args or {})  # Airflow's own annotation admits no dict.
    with TaskGroup(group_id, default_args=defaults) as group:
        ids = round_ids(group.child_id(""), rounds)
        if job is not None:
            _add_jobs(job, ids, settings, each_trial, csv_pvc, csv_image)
        else:
            _add_engine(finetune or {}, ids, settings, each_trial)
    return group


def _add_jobs(
    job: Mapping[str, Any], ids: Sequence[RoundIds], search: Object, each_trial: Object, pvc: Any, image: str
) -> None:
    first = FirstPlanOperator(task_id="plan_1", search=search)
    where = {name: job[name] for name in _WHERE if name in job}
    site = job.get("site") or Site(hardware="cpu")
    saving = Pipeline(pvc=pvc, site=site, image=image)._task("leaderboard", {})
    board = saving.operator_arguments(Work(SaveLeaderboard)) | where
    _add_rounds(ids, first.output, JobTrial, {**each_trial, **job}, board)


def _add_engine(
    finetune: Mapping[str, Any], ids: Sequence[RoundIds], search: Object, each_trial: Object
) -> None:
    for name in finetune.keys() - set(_FINETUNE):
        raise InvalidInputError(f"Invalid argument: finetune.{name}: unknown. {suggestion(name, _FINETUNE)}")
    if "training" in finetune:
        finetune = {**finetune, "training": with_chat_template_quoted(finetune["training"])}
    given = SimpleNamespace(**{**dict.fromkeys(_FINETUNE), "evaluate": True, **finetune})
    refuse_without_scores(finetune, () if evaluates(given.evaluate) else ("prompt",))
    engine, given.image = find_engine(given.engine, given.image)
    pipeline, base, data = begin(given)
    task, train, ancestry = pipeline._training(
        given.engine,
        base,
        data,
        given.training,
        given.num_nodes,
        {"image": given.image},
        check_fit=given.check_fit,
    )
    plan = {"setup": train["setup"], "training": given.training, "validation_split": given.validation_split}
    first = FirstPlanOperator(task_id="plan_1", search=search, plan=plan, engine=engine)
    checked(first)
    train["outlooks"][0].plan_id = first.task_id
    first >> [root for root in first.task_group.get_roots() if root is not first]  # type: ignore[union-attr]

    # Both are part of a stored key, with these names.
    about = {name: value for name, value in finetune.items() if name not in _NOT_IN_KEY}
    about |= {"image": given.image, "site": dump(given.site or Site())}
    inputs = {**train["inputs"], "base_model": base, "scored_on": data}
    if isinstance(given.engine, Script):
        about["command"] = content_hash(list(given.engine.command))
    literal = {**(train["work"].literal or {}), "export_step": engine.export.step_name}
    trial = {
        "work": replace(train["work"], around=Trial, literal=literal),
        "arguments": {"evaluation_rows": given.evaluation_rows}
        | present(evaluation_accelerators=given.evaluation_accelerators),
        "inputs": inputs,
        "finetune": about,
    }
    board = task.operator_arguments(Work(SaveLeaderboard))
    best = _add_rounds(ids, first.output, StepTrial, each_trial | train | trial, board)
    best.ancestry = replace(ancestry, kind=Checkpoint, pvc=given.pvc)
    tuned = pipeline.export(best.output)
    if given.evaluate:
        measure(pipeline, given, tuned)


def _add_rounds(
    ids: Sequence[RoundIds], plan: XComArg, operator: type[JobTrial | StepTrial], each: Object, board: Object
) -> LeaderboardOperator:
    """Adds the trials, the later plans and the leaderboard."""
    trials = operator.partial(task_id="trials_1", **each).expand(planned=plan)
    began: BaseOperator = EmptyOperator(task_id="trials_start", trigger_rule="all_success")
    began.set_upstream(list(trials.upstream_list))
    began >> trials
    for number in range(2, len(ids) + 1):
        planner = NextPlanOperator(task_id=f"plan_{number}", rounds=ids[:number], trigger_rule="none_failed")
        planner.set_upstream(_after_round(number - 1, began, trials))
        began = planner
        trials = operator.partial(task_id=f"trials_{number}", **each).expand(planned=planner.output)
    leaderboard = LeaderboardOperator(task_id="leaderboard", rounds=ids, trigger_rule="none_failed", **board)
    leaderboard.set_upstream(_after_round(len(ids), began, trials))
    return leaderboard


def _after_round(number: int, began: BaseOperator, trials: Any) -> list[BaseOperator]:
    """What follows these runs however the trials ended, and is upstream_failed if they never began.

    No one trigger rule says that: `ran` alone would stop waiting at a skipped trial. A setup and teardown
    would, but a run that is marked failed while a teardown is pending ends as a success.
    """
    ran = EmptyOperator(task_id=f"ran_{number}", trigger_rule="all_done_min_one_success")
    ended = EmptyOperator(task_id=f"ended_{number}", trigger_rule="all_done")
    ran.set_upstream([began, trials])
    ended.set_upstream(trials)
    return [ran, ended]


def _check_count(name: str, value: Any, most: int) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise InvalidInputError(
            f"{name} is {shown(value)}. It shapes the DAG, so give it a plain number from 1 to {most:,}."
        )
