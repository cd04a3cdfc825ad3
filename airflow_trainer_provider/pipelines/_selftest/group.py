"""The task group of the self-test."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from airflow.sdk import TaskGroup

from airflow_trainer_provider._manifests.site import Site
from airflow_trainer_provider._steps.selftest.interruption import Interrupt
from airflow_trainer_provider._steps.selftest.model import ROWS, MakeModel
from airflow_trainer_provider._steps.selftest.nodes import CheckNetwork, CheckVolume
from airflow_trainer_provider._steps.step import Checkpoint
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines._pipeline import Pipeline
from airflow_trainer_provider.pipelines._request import Work
from airflow_trainer_provider.pipelines._selftest.report import ReportOperator
from airflow_trainer_provider.pipelines._step import StepOperator
from airflow_trainer_provider.pipelines._tasks import find_engine

# Every step trains on all the rows, so its loss is what transformers measures for the weights before it.
_TRAINING = {
    "global_batch_size": ROWS,
    "max_length": 64,
    "max_steps": 1000,  # Far enough that the signal always comes first.
    "checkpoint_every": 6,
    "warmup_ratio": 0,
}
_LEARNING_RATES = {"megatron": 5e-4, "llamafactory": 3e-3}


def selftest(
    *,
    engine: str,
    pvc: str,
    site: Site | None = None,
    image: str | None = None,
    group_id: str = "selftest",
    default_args: Mapping[str, Any] | None = None,
) -> TaskGroup:
    """Take a tiny model through an engine on two nodes, with no download, and report what works.

    `engine` is "megatron" or "llamafactory". The other arguments mean what they mean to `finetune`.
    """
    if engine not in _LEARNING_RATES:
        raise InvalidInputError(
            f'There is no self-test for the engine {engine!r}. Use "megatron" or "llamafactory".'
        )
    training = _TRAINING | {"learning_rate": _LEARNING_RATES[engine]}
    image = find_engine(engine, image)[1]
    pipeline = Pipeline(pvc=pvc, site=site, image=image)
    defaults: Any = dict(default_args or {})  # Airflow's own annotation admits no dict.
    with TaskGroup(group_id, default_args=defaults) as group:
        made = pipeline._task("make_model", {}, num_nodes=2)
        model = made.add(Work(MakeModel))
        # Its folder holds the rows too, which need no preparing.
        _, train, ancestry = pipeline._training(
            engine, model, model, training, 2, {"image": image}, prepared=True
        )

        from_step_0 = training | {"seed": "{{ ti.try_number }}"}
        interrupting: dict[str, Any] = {
            "work": replace(train["work"], around=Interrupt),
            "training": from_step_0,
            "max_restarts": 0,  # A restart would resume, and hide the fault that a self-test is to show.
        }
        interrupt = StepOperator(task_id="interrupt", **train | interrupting)
        interrupt.ancestry = replace(ancestry, kind=Checkpoint, pvc=pvc)
        stopped = f"ti.xcom_pull({interrupt.task_id!r}).outputs"
        one_more_step = {
            "seed": f"{{{{ {stopped}.seed }}}}",
            "stop_at_step": f"{{{{ {stopped}.step + 1 }}}}",
        }
        resuming: dict[str, Any] = {"training": training | one_more_step}
        resume = StepOperator(task_id="resume", **train | resuming)
        pipeline.evaluate(pipeline.export(interrupt.output))

        volume, network = (
            StepOperator(
                task_id=task_id,
                trigger_rule="all_done",
                max_restarts=0,
                **made.operator_arguments(Work(step)),
            )
            for task_id, step in {"check_volume": CheckVolume, "check_network": CheckNetwork}.items()
        )
        # One after the other, as without a queue two jobs could each get one node and wait for ever.
        interrupt >> resume >> volume >> network
        ends = list(group.get_leaves())
        ends >> ReportOperator(task_id="report", trigger_rule="all_done")
    return group
