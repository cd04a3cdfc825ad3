"""The one operator that builds a step's pod."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import reduce
from pathlib import Path
from typing import Any, Literal

from airflow.sdk import Context

from airflow_trainer_provider._airflow.arguments import Duration, spending_no_retries
from airflow_trainer_provider._airflow.compat import AirflowSkipException
from airflow_trainer_provider._airflow.session import Session
from airflow_trainer_provider._airflow.step_note import STEP_XCOM, StepNote
from airflow_trainer_provider._cluster import planning
from airflow_trainer_provider._cluster.api import HIDDEN, Api
from airflow_trainer_provider._cluster.images import image_digest
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.resources import VOLUME_CLAIMS
from airflow_trainer_provider._cluster.wait_types import Assignment, Outcome
from airflow_trainer_provider._local.store import StateStore
from airflow_trainer_provider._manifests.arguments import PENDING
from airflow_trainer_provider._manifests.options import layered, parse_options, queues_in
from airflow_trainer_provider._manifests.saving import time_to_save
from airflow_trainer_provider._manifests.site import Site, place
from airflow_trainer_provider._manifests.structure import content_hash, merge, named
from airflow_trainer_provider._objects import PREFIX, Object, dig
from airflow_trainer_provider._steps.bundle import ZIP, build_zip, encode_settings
from airflow_trainer_provider._steps.checkpoints import RUN_VARIABLE
from airflow_trainer_provider._steps.engines.script import RunScript
from airflow_trainer_provider._steps.engines.train import Train
from airflow_trainer_provider._steps.fit import FIT_VARIABLE, Fit
from airflow_trainer_provider._steps.generations import GENERATION_VARIABLE, RESTART_VARIABLE
from airflow_trainer_provider._steps.records import IMAGE_VARIABLE
from airflow_trainer_provider._steps.step import SETTINGS_VARIABLE, Holds, Step
from airflow_trainer_provider._steps.torchrun import STARTUP_VARIABLE
from airflow_trainer_provider._steps.workspace import WORKSPACE_VARIABLE
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.operators import TrainJobOperator
from airflow_trainer_provider.operators._default_queue import or_default_queue
from airflow_trainer_provider.pipelines._ascend import check_ascend
from airflow_trainer_provider.pipelines._checking import Checked, See, as_rendered, seen
from airflow_trainer_provider.pipelines._outlook import Outlook
from airflow_trainer_provider.pipelines._request import Request, Work, devices, read_request
from airflow_trainer_provider.pipelines._results import Ancestry, outputs_of
from airflow_trainer_provider.pipelines._setup import Setup, read_setup, read_training
from airflow_trainer_provider.pipelines._turns import TakingTurns, Turn

_WORKSPACE = "/mnt/airflow-trainer"
_VOLUME_LABEL = f"pipelines.{PREFIX}/volume"  # Keys under the bare prefix are dropped from runtimes.
_RESTART = {"fieldRef": {"fieldPath": "metadata.annotations['jobset.sigs.k8s.io/restart-attempt']"}}
_TRAINING_RESTARTS = 10  # For a fortnight on a thousand GPUs. Restarts that bring no progress end sooner.
_OTHER_RESTARTS = 3  # Such a step shows no progress, so only this ends its restarts.
# A DAG may set these for its other tasks, so they are named in a warning and not refused.
DECIDED = (
    *("manifest", "runtime", "image", "command", "args", "num_nodes", "num_proc_per_node"),
    *("resources_per_node", "dataset_initializer", "model_initializer", "site", "code", "requirements"),
)


class StepOperator(Checked, TakingTurns):
    """
    :param setup: The fields of `Setup`, still with their templates.
    :param arguments: The step's own options, likewise. `training` are its engine's.
    :param inputs: Earlier tasks' results, by the names of the step's fields.
    :param outlooks: Of the trainings that this step is, or converts the model for.
    :param look_only: The step only reports whether its output is there to be reused.
    :param lookup_task_id: The task that has so looked. If it found the output, this one needs no job.
    :param own_keywords: The arguments that were given to this very step. They win over the site, and default_args lose.
    :param stall_timeout: It and `fail_on_nan` are for trainings. Another step has them only as own keywords.
    """

    _OWN_FIELDS = ("setup", "arguments", "training", "inputs")
    template_fields: Sequence[str] = (*_OWN_FIELDS, "run_id", *TrainJobOperator.template_fields)
    template_fields_renderers = dict.fromkeys(_OWN_FIELDS, "json")
    template_ext: Sequence[str] = ()  # A dataset's name may end in .json, and is no template for that.

    def __init__(
        self,
        *,
        work: Work,
        setup: Mapping[str, Any],
        arguments: Mapping[str, Any],
        training: Any,
        inputs: Mapping[str, Any],
        outlooks: list[Outlook],
        look_only: bool = False,
        lookup_task_id: str | None = None,
        own_keywords: Sequence[str] = (),
        wait: bool = True,
        stall_timeout: Duration | Literal["auto"] = "auto",
        fail_on_nan: bool = True,
        max_restarts: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not wait:
            raise InvalidInputError(
                "A pipeline's next step needs this one's output. Take wait out of default_args."
            )
        trains = issubclass(work.step, Train) and not look_only
        if max_restarts is None:
            max_restarts = _TRAINING_RESTARTS if trains else _OTHER_RESTARTS
        super().__init__(
            stall_timeout=stall_timeout if trains or "stall_timeout" in own_keywords else None,
            fail_on_nan=fail_on_nan if trains or "fail_on_nan" in own_keywords else False,
            max_restarts=max_restarts,
            **kwargs,
        )
        self.work = work
        self.setup = setup
        self.arguments = arguments
        self.training = training
        self.inputs = inputs
        self.outlooks = outlooks
        self.look_only = look_only
        self.lookup_task_id = lookup_task_id
        self.own_keywords = own_keywords
        self.run_id = "{{ run_id }}"
        self.ancestry = Ancestry()
        self._later: list[Any] = []
        self._fit: Fit | None = None
        self._owner = "task"

    def check(self, see: See) -> Request | None:
        """None if this run has no use for the task."""
        given = seen(self.arguments, see) | dict(self.work.literal or {})
        if not (request := read_request(self.work, given, self.setup, self._training(), see)):
            return None
        for name, value in seen(self.inputs, see).items():
            if isinstance(value, str):
                outputs_of(name, value)
        if (code := request.settings.get("source")) and given.get("code") not in (None, PENDING):
            self._code_files(code, as_written=self._written_code())
        return request

    def check_ahead(self, context: Context) -> None:
        self._later = self.check_later_tasks(context)

    def _check_ahead(self, context: Context) -> Any:
        for outlook in self.outlooks:
            outlook.is_enforced(self.seeing(context))
        return super()._check_ahead(context)

    def execute(self, context: Context) -> Object:
        with spending_no_retries():
            if not (request := self.check(as_rendered)):
                raise AirflowSkipException(f"{self.work.needs} is not set.")
            check_ascend(request.setup, is_local=bool(self._backend().local_home))
            self.check_ahead(context)
        if self.look_only and self._holds(request.setup) == "no accelerator":
            self.log.info("The next task holds no accelerator, so it can look for its output by itself.")
            return {"format": 1, "outputs": {"cached": False}}
        found = self._looked_up(context)
        if warning := dig(found, "outputs", "warning"):
            self.log.warning("%s", warning)
        if dig(found, "outputs", "cached"):
            if context["ti"].try_number == 1:
                self.log.info("Reusing %s, as its inputs have not changed.", found["outputs"]["path"])
                return self._noted(context, found)
            if issubclass(self.work.step, Train):
                # What was found may have been deleted since, which may be why the task was cleared.
                self._turn = Turn(looks=True)
        return super().execute(context)

    def look_ahead(self, context: Context) -> None:
        """Gathers what the next job's plan needs from Airflow, which only this thread may ask."""
        if self._looks:
            self._fit = self._fit_for(context)
        elif expected := dig(self._looked_up(context), "outputs", "checkpoint_bytes"):
            self._turn = replace(self._turn, checkpoint_bytes=self._turn.checkpoint_bytes or expected)

    def _looked_up(self, context: Context) -> Object:
        ti: Any = context["ti"]
        return (self.lookup_task_id and ti.xcom_pull(self.lookup_task_id, map_indexes=ti.map_index)) or {}

    def _run_job(self, context: Context, *, defer: bool, replacing: Outcome | None = None) -> Outcome:
        with spending_no_retries():
            self.look_ahead(context)
        return super()._run_job(context, defer=defer, replacing=replacing)

    def _fit_for(self, context: Context) -> Fit | None:
        if not (self.outlooks and (request := self.check(as_rendered))):
            return None
        see, outlooks = self.seeing(context), self.outlooks
        if issubclass(self.work.step, Train):
            training = read_training(outlooks[0].engine, self._training(), as_rendered)
            if longest := dig(self.inputs.get("tokens"), "outputs", "longest"):
                training["max_length"] = min(training["max_length"], max(longest, 2))
            each_ones = [[outlooks[0].job(request.setup, training, see)]]
        else:
            each_ones = [outlook.jobs_ahead(context, see) for outlook in outlooks]
        if not all(each_ones):
            return None
        paths = {name: outputs_of(name, result)["path"] for name, result in self.inputs.items()}
        return Fit(
            model=paths["model"],
            converted=paths.get("converted"),
            jobs=[job for jobs in each_ones for job in jobs],
            exported=all(outlook.is_exported() for outlook in outlooks),
            enforced=all(outlook.is_enforced(see) for outlook in outlooks),
        )

    async def _look_back(self, api: Api, namespace: str, claim: Claim) -> None:
        self._owner = claim.owner

    async def _plan(self, api: Api, namespace: str) -> planning.JobPlan:
        request = self.check(as_rendered)
        assert request
        one_node = not self._backend().local_home and await self._is_bound_to_a_node(api, namespace, request)
        if ignored := [name for name in DECIDED if getattr(self, name) not in (None, "")]:
            self.log.warning(
                "A pipeline decides these, and ignores them in default_args: %s.", ", ".join(ignored)
            )
        given = {name: value for name, value in self._job_options().items() if name not in DECIDED}
        own = {name: given.pop(name) for name in self.own_keywords if name in given}
        layers = {"env": self._generation(api.now())}, own, self._describe(request, one_node=one_node), given
        options = or_default_queue(reduce(layered, map(parse_options, layers)))
        return await planning.plan_trainjob(api, namespace, options, [], max_restarts=self.max_restarts)

    def _generation(self, now: float) -> list[Object]:
        """What lets a step tell that a later job of its task, or a restart of its own, has taken its place."""
        return [
            {"name": GENERATION_VARIABLE, "value": f"{self._owner}-{round(now * 1000)}"},
            {"name": RESTART_VARIABLE, "valueFrom": _RESTART},
        ]

    def _is_fenced(self) -> bool:
        return self.work.step.fenced

    def _runs_own_code(self) -> bool:
        return self.work.step is RunScript and not self._looks

    def _queues(self) -> Sequence[str]:
        return queues_in(self._queue_name(read_setup(self.setup, as_rendered)), self.queue_name)

    def _queue_name(self, setup: Setup) -> Any:
        return (self._turn.accelerators and setup.accelerator_queue) or setup.site.queue_name

    def _assignment(self, job: Object) -> Assignment:
        """A job that looks for a training's output, or scores it, makes no progress that could stall."""
        assignment = super()._assignment(job)
        # From the job, as one that was adopted may be at a later turn than this task.
        variable = named(dig(job, "spec", "trainer", "env"), SETTINGS_VARIABLE)
        if not _is_idle(json.loads(variable.get("value", "{}"))):
            return assignment
        return replace(assignment, limits=replace(assignment.limits, stall_timeout=None))

    def _describe(self, request: Request, *, one_node: bool) -> Object:
        setup, needs = request.setup, self.work.step.needs
        image = (needs.image == "tools" and setup.site.tools_image) or setup.image
        holds = "little" if self._looks else self._holds(setup)
        options = place(
            self._site(setup, holds),
            holds,
            image,
            some=self._turn.accelerators or 1,
            resources={} if self._looks else setup.resources,
            beside={_VOLUME_LABEL: content_hash(setup.pvc)} if one_node else None,
        )
        earlier = {name: outputs_of(name, result) for name, result in self.inputs.items()}
        step = outermost = self._step(request, earlier, image)
        if around := self.work.around:
            inner = {"train_step": step.step_name, "train_settings": asdict(step)}
            given = around.own(devices(setup)) | around.settings_from(earlier)
            outermost = around(**inner, **request.around, **given)
        settings = {
            **asdict(outermost),
            **self._turn.settings,
            "force": setup.force,
            "look_only": self._looks,
        }
        if self._looks and self._fit:
            options["env"][FIT_VARIABLE] = encode_settings(asdict(self._fit))
        is_idle = _is_idle(settings)  # It reports to no tracker.
        if "packages" in earlier:
            settings["packages"] = earlier["packages"]["path"]
        options["env"] |= {
            WORKSPACE_VARIABLE: _WORKSPACE,
            SETTINGS_VARIABLE: encode_settings(settings),
            RUN_VARIABLE: content_hash([self.dag_id, self.run_id]),
            IMAGE_VARIABLE: image,
            STARTUP_VARIABLE: f"{self.startup_timeout or 0:.0f}",
        }
        return options | {
            "command": ["python", ZIP, outermost.step_name],
            "num_nodes": setup.num_nodes if holds == "all nodes" else 1,
            "secret_env": options["secret_env"] | setup.secret_env(() if is_idle else step.credentials()),
            "pvcs": {_WORKSPACE: setup.pvc},
            "files": {ZIP: build_zip(), **self._files()},
        }

    def _site(self, setup: Setup, holds: Holds) -> Site:
        specs = dict(self.pod_spec or {}), dict(setup.site.pod_spec)
        grace = time_to_save(self._turn.checkpoint_bytes) if holds == "all nodes" else {}
        own = merge(*specs[::-1] if "pod_spec" in self.own_keywords else specs)
        return replace(setup.site, pod_spec=grace | own, queue_name=self._queue_name(setup))

    def _step(self, request: Request, earlier: Mapping[str, Object], image: str) -> Step[Any]:
        setup, step = request.setup, self.work.step
        around_it = {
            **{name: getattr(setup, name) for name in ("num_nodes", "processes", "pvc")},
            **devices(setup),
            "image": image,
            "env_digest": content_hash(self.env) if self.env else "",
            "dag_run": {"dag_id": self.dag_id, "run_id": self.run_id},
        }
        return step(**step.own(around_it) | step.settings_from(earlier) | request.settings)

    @staticmethod
    def _connection_of(site: Any) -> Object:
        return {}  # The pipeline's own site decides, not one in default_args.

    def _training(self) -> Any:
        return self.training

    def _files(self) -> dict[str, bytes]:
        """Those that are sent along with the steps."""
        code = self.arguments.get("code")
        return self._code_files(code, as_written=self._written_code()) if code else {}

    def _written_code(self) -> Any:
        return dig(self._as_written, "arguments", "code") if self._rendered else self.arguments.get("code")

    def _arguments(self) -> Object:
        own = {"literal": self.work.literal, "files": self._digest(self._files)}
        return {name: getattr(self, name) for name in self.template_fields} | own

    def _holds(self, setup: Setup) -> Holds:
        if self._turn.accelerators is not None:
            return "one accelerator" if self._turn.accelerators else "no accelerator"
        return setup.holding(self.work.step.needs.holds)

    def _finish(self, context: Context, outcome: Outcome) -> Object:
        if (
            issubclass(self.work.step, Train)
            and outcome.outputs.get("path")
            and not outcome.outputs["cached"]
        ):
            with Session(self._backend()) as session:
                if digest := session.run(image_digest(session.api, outcome.job)):
                    outcome = replace(outcome, outputs=outcome.outputs | {"image_digest": digest})
        return self._noted(context, super()._finish(context, outcome))

    def _noted(self, context: Context, result: Object) -> Object:
        if not self.look_only:
            pvc, home = read_setup(self.setup, as_rendered).pvc, self._backend().local_home
            folder = home and str(StateStore(Path(home)).volume_path(result["namespace"], pvc))
            inputs = {name: dig(each, "outputs", "path") for name, each in self.inputs.items()}
            context["ti"].xcom_push(STEP_XCOM, StepNote(pvc, folder, inputs).to_dict())
        return result

    async def _is_bound_to_a_node(self, api: Api, namespace: str, request: Request) -> bool:
        pvc = request.setup.pvc
        try:
            claim = await api.get(VOLUME_CLAIMS, namespace, pvc)
        except HIDDEN as error:
            self.log.warning("Taking it on trust that several nodes can share the PVC. %s", error)
            return False
        if claim is None:
            raise InvalidInputError(f'There is no PVC "{namespace}/{pvc}". Create it, or correct pvc.')
        modes = dig(claim, "spec", "accessModes", default=[])
        setups = [each.setup for each in (request, *self._later) if isinstance(each, Request)]
        nodes = max(each.num_nodes for each in setups if each.pvc == pvc)
        if "ReadWriteMany" not in modes and nodes > 1:
            raise InvalidInputError(
                f'PVC "{namespace}/{pvc}" is {" and ".join(modes)}, so {nodes} nodes cannot '
                "write checkpoints to it. Use a ReadWriteMany PVC, or one node."
            )
        return "ReadWriteMany" not in modes


def _is_idle(settings: Object) -> bool:
    return bool(settings.get("look_only") or settings.get("trained"))
