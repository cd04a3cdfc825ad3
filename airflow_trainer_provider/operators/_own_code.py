"""Brings a user's code and requirements to every node of a TrainJob."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_trainer_provider._cluster.api import Api, list_all
from airflow_trainer_provider._cluster.ownership import Claim
from airflow_trainer_provider._cluster.resources import TRAINJOBS
from airflow_trainer_provider._manifests.options import JobOptions, layered, parse_options
from airflow_trainer_provider._manifests.site import Site, little, place
from airflow_trainer_provider._manifests.structure import (
    merge,
    named,
    patched_jobs,
    pod_of,
    trainer_container,
)
from airflow_trainer_provider._objects import OWNER_LABEL, dig
from airflow_trainer_provider._steps.bundle import FOLDER, ZIP, build_zip, encode_settings
from airflow_trainer_provider._steps.errors import BadInput
from airflow_trainer_provider._steps.locations import Location
from airflow_trainer_provider._steps.own_code.code import ARCHIVE, git_address, pack
from airflow_trainer_provider._steps.own_code.requirements import check_requirements, requirement_lines
from airflow_trainer_provider._steps.step import SETTINGS_VARIABLE, Step
from airflow_trainer_provider._steps.workspace import WORKSPACE_VARIABLE
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.operators._job import JobOperator

if TYPE_CHECKING:
    from airflow_trainer_provider._cluster.planning import JobPlan
    from airflow_trainer_provider._cluster.wait_types import Outcome

_COMMIT_VARIABLE = "AIRFLOW_TRAINER_COMMIT"
_RESOLVER = "airflow-commit"  # How the name of the job that resolves a revision starts.


class OwnCode(JobOperator):
    """A branch or a tag is first resolved by a small job of its own, as only pods get the credentials.

    The commit is then kept on the job, where a later try or a replacement finds it.
    """

    code: Any
    requirements: Any
    pod_spec: Any
    _commit: str | None = None

    def _git(self) -> Location | None:
        return _checking("code", git_address, self.code) if self.code else None

    def _is_unresolved(self) -> bool:
        git = self._git()
        return bool(git and not self._commit and not re.fullmatch("[0-9a-f]{40}", git.revision))

    def _code_files(self, code: Any, *, as_written: Any) -> dict[str, bytes]:
        """Only the DAG's own text may name a folder outside the DAG's, as the folder leaves this machine."""
        if not code or _checking("code", git_address, code):
            return {}
        home = Path(self.dag.folder).resolve()
        folder = (home / code).resolve()
        if not (code == as_written or folder.is_relative_to(home)):
            raise InvalidInputError(
                f"Invalid argument: code: {code!r} lies outside the DAG's folder, {home}."
            )
        return {f"{FOLDER}/{ARCHIVE}": _checking("code", pack, folder)}

    def _own_files(self) -> dict[str, bytes]:
        return self._code_files(self.code, as_written=(self._as_written or vars(self))["code"])

    def _digest(self, files: Callable[[], dict[str, bytes]]) -> str | None:
        """None also where they cannot be read, which the plan will say: an adopted job needs none."""
        try:
            return hashlib.sha256(b"".join(sent.values())).hexdigest() if (sent := files()) else None
        except InvalidInputError:
            return None

    def _with_code(self, options: JobOptions) -> JobOptions:
        # Not at the top, where every parse of a DAG would pay for it.
        from airflow_trainer_provider._steps.own_code.launch import WithCode

        requirements = requirement_lines(self.requirements)
        if not (self.code or requirements):
            return options
        if not options.command:
            raise InvalidInputError("code and requirements are set up before a command. Pass it as command.")
        if self._is_unresolved() and not self.wait:
            raise InvalidInputError(
                "With wait=False no branch can be resolved. Put a whole commit after the @."
            )
        _checking("requirements", check_requirements, requirements)
        git, env = self._git(), {}
        code = self._pinned(git, self._commit) if git else self.code or ""
        if git:
            env[_COMMIT_VARIABLE] = self._commit or git.revision
        inner = named(options.env, SETTINGS_VARIABLE).get("value", "")
        step = WithCode(code=code, requirements=requirements, inner_settings=inner)
        own = _running(step, *options.command, env=env, files=self._own_files())
        return layered(own, options)

    def _resolving(self, options: JobOptions, plan: "JobPlan", site: Site) -> JobOptions:
        """The job that finds the commit. It has the real one's image, identity and queue, and no accelerator."""
        from airflow_trainer_provider._steps.own_code.launch import ResolveCommit

        trainer = trainer_container(plan.runtime) | plan.job["spec"]["trainer"]
        requested = dig(trainer.get("resourcesPerNode") or trainer.get("resources"), "requests", default={})
        pods = map(pod_of, patched_jobs(plan.job, plan.runtime))
        site = replace(
            site,
            pod_spec=merge(dict(site.pod_spec), self.pod_spec or {}),
            image_pull_secrets=[each["name"] for pod in pods for each in pod.get("imagePullSecrets", [])],
        )
        runtime = place(site, "little", site.tools_image or trainer["image"])["runtime"]
        own = {"name": _RESOLVER, "runtime": runtime, "resources_per_node": little(requested)}
        queue = dig(plan.job, "metadata", "labels", default={}) | options.labels
        kept = ("env", "secret_env", "service_account", "node_selector", "tolerations")
        shared = options.model_dump(include=set(kept)) | {"labels": queue}
        step = _running(ResolveCommit(code=self.code), env={"NVIDIA_VISIBLE_DEVICES": "void"})
        return layered(step, parse_options(shared | own))

    async def _look_back(self, api: Api, namespace: str, claim: Claim) -> None:
        if not self._is_unresolved():
            return
        for job in await list_all(api, TRAINJOBS, namespace, labels=f"{OWNER_LABEL}={claim.owner}"):
            theirs, env = Claim.of(job), dig(job, "spec", "trainer", "env")
            commit, settings = (
                named(env, name).get("value", "") for name in (_COMMIT_VARIABLE, SETTINGS_VARIABLE)
            )
            if commit and theirs and (theirs.attempt == claim.attempt or claim.is_retry_of(theirs)):
                is_same_code = json.loads(settings)["code"] == self._pinned(self._git(), commit)
                self._commit = commit if is_same_code else None

    def _to_replace(self, outcome: "Outcome") -> "Outcome | None":
        if outcome.error or not (self.code and outcome.job.name.startswith(_RESOLVER)):
            return super()._to_replace(outcome)
        self._commit = outcome.outputs.get("commit")  # If that was lost with its pod, it is resolved again.
        self.log.info("%s is at the commit %s.", self.code, self._commit)
        return replace(outcome, evictions=outcome.evictions - 1)  # A replacement counts as an eviction.

    @staticmethod
    def _pinned(git: Any, commit: str | None) -> str:
        return f"git+{git.address}@{commit}#{git.path}".removesuffix("#") if commit else str(git)


def _running(step: Step[Any], *command: str, env: dict[str, str], files: Any = None) -> JobOptions:
    ours = {WORKSPACE_VARIABLE: FOLDER, SETTINGS_VARIABLE: encode_settings(asdict(step))}
    files = {ZIP: build_zip(), **(files or {})}
    options = parse_options({"env": ours | env, "files": files})
    return options.model_copy(update={"command": ["python", ZIP, step.step_name, *command]})


def _checking(name: str, check: Callable[[Any], Any], value: Any) -> Any:
    try:
        return check(value)
    except (BadInput, OSError) as error:
        raise InvalidInputError(f"Invalid argument: {name}: {error}") from None
