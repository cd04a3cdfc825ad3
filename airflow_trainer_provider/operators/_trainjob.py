"""Creates a Kubeflow TrainJob and follows it to its end."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow_trainer_provider._cluster.api import Api
from airflow_trainer_provider._manifests.options import Arguments, parse_arguments, parse_options, queues_in
from airflow_trainer_provider._manifests.site import Site, on_site
from airflow_trainer_provider._manifests.structure import present
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._stored import dump
from airflow_trainer_provider.operators._default_queue import or_default_queue
from airflow_trainer_provider.operators._documents import Manifest, documents_of, namespace_in
from airflow_trainer_provider.operators._job import JobOperator
from airflow_trainer_provider.operators._own_code import OwnCode

if TYPE_CHECKING:
    from airflow.sdk import XComArg

    from airflow_trainer_provider._cluster.planning import JobPlan

_JOB_ARGUMENTS = (
    "runtime",
    "name",
    "image",
    "command",
    "args",
    "env",
    "secret_env",
    "num_nodes",
    "num_proc_per_node",
    "resources_per_node",
    "queue_name",
    "priority_class",
    "pvcs",
    "node_selector",
    "tolerations",
    "service_account",
    "image_pull_secrets",
    "dataset_initializer",
    "model_initializer",
    "labels",
    "annotations",
)


class _Where(Arguments):
    site: Site | None = None


class TrainJobOperator(OwnCode):
    """Create a TrainJob from arguments, a manifest or both, and wait through admission to completion.

    Arguments win over the manifest, and all of those below are templated. docs/operators.md has the rest:
    the connection, the timeouts, cleanup and logs.

    :param manifest: A TrainJob for any Trainer from 2.0 to 2.3: a dict, YAML, or the name of a YAML file.
    :param runtime: A runtime's name, its manifest, or the output of a TrainingRuntimeOperator.
        Without one, a torch runtime is generated for `image`.
    :param name: The start of the job's name. By default, the DAG and task ids.
    :param secret_env: Variables that come from Secrets, as `{"HF_TOKEN": "secret-name/key"}`.
    :param num_proc_per_node: By default, one process for each accelerator.
    :param resources_per_node: `{"cpu": 8, "nvidia.com/gpu": 1}`, or separate `requests` and `limits`.
    :param queue_name: The Kueue LocalQueue, or several to try in turn. By default, `[trainer] queue_name`.
    :param priority_class: The Kueue WorkloadPriorityClass.
    :param pvcs: Claims to mount, as `{"/mnt/models": "claim-name"}`.
    :param dataset_initializer: A storage URI, or Trainer's own dict. So is `model_initializer`.
    :param site: A cluster's settings, under these arguments: its devices, queue and the rest.
    :param pod_spec: Laid over the pod of the generated runtime, whose container is called `node`.
    :param code: A folder beside the DAG, or a git address. It becomes the working directory of `command`.
    :param requirements: What pip is to add to the image: a list, or the name of a .txt file in `code`.
    """

    template_fields: Sequence[str] = (
        *("manifest", "site", "pod_spec", "code", "requirements"),
        *_JOB_ARGUMENTS,
        *JobOperator.template_fields,
    )

    def __init__(
        self,
        *,
        manifest: Manifest = None,
        runtime: "str | Mapping[str, Any] | XComArg | None" = None,
        name: str | None = None,
        image: str | None = None,
        command: Sequence[str] | None = None,
        args: Sequence[str] | None = None,
        env: Mapping[str, Any] | Sequence[Object] | None = None,
        secret_env: Mapping[str, str | Object] | None = None,
        num_nodes: int | str | None = None,
        num_proc_per_node: int | str | None = None,
        resources_per_node: Mapping[str, Any] | None = None,
        queue_name: str | Sequence[str] | None = None,
        priority_class: str | None = None,
        pvcs: Mapping[str, str] | None = None,
        node_selector: Mapping[str, str] | None = None,
        tolerations: Sequence[Object] | None = None,
        service_account: str | None = None,
        image_pull_secrets: Sequence[str] | None = None,
        dataset_initializer: str | Object | None = None,
        model_initializer: str | Object | None = None,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
        site: Site | None = None,
        pod_spec: Mapping[str, Any] | None = None,
        code: str | os.PathLike[str] | None = None,
        requirements: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**self._connection_of(site) | kwargs)
        # Other operators have arguments of these names, for which a DAG's default_args may be meant.
        given: Object = {"pod_spec": pod_spec, "code": code, "requirements": requirements}
        given["site"] = None if isinstance(site, Site) else site
        defaults = kwargs.get("default_args") or {}
        self._not_inherited = [name for name, value in given.items() if value and defaults.get(name) is value]
        # As a plain dict, which Airflow copies to render. It would render an object in place, for all who share it.
        self.site = dump(site) if isinstance(site, Site) else site
        self.pod_spec = pod_spec
        self.code = os.fspath(code) if isinstance(code, os.PathLike) else code
        self.requirements = requirements
        vars(self).update(dict.fromkeys(self._not_inherited))
        self.manifest = manifest
        self.runtime = runtime
        self.name = name
        self.image = image
        self.command = command
        self.args = args
        self.env = env
        self.secret_env = secret_env
        self.num_nodes = num_nodes
        self.num_proc_per_node = num_proc_per_node
        self.resources_per_node = resources_per_node
        self.queue_name = queue_name
        self.priority_class = priority_class
        self.pvcs = pvcs
        self.node_selector = node_selector
        self.tolerations = tolerations
        self.service_account = service_account
        self.image_pull_secrets = image_pull_secrets
        self.dataset_initializer = dataset_initializer
        self.model_initializer = model_initializer
        self.labels = labels
        self.annotations = annotations

    @staticmethod
    def _connection_of(site: Any) -> Object:
        return (
            present(namespace=site.namespace, kubernetes_conn_id=site.kubernetes_conn_id)
            if isinstance(site, Site)
            else {}
        )

    def _job_options(self) -> dict[str, Any]:
        return {argument: getattr(self, argument) for argument in _JOB_ARGUMENTS}

    def _site_given(self) -> Site | None:
        return parse_arguments(_Where, {"site": self.site}).site

    def _queues(self) -> Sequence[str]:
        site = self._site_given()
        return queues_in(self.queue_name, site and site.queue_name)

    def _target(self) -> tuple[str, str | None]:
        return "TrainJob", namespace_in(documents_of(self.manifest))

    async def _plan(self, api: Api, namespace: str) -> "JobPlan":
        # Not at the top, where every parse of a DAG would pay for it.
        from airflow_trainer_provider._cluster.planning import plan_trainjob

        for name in self._not_inherited:
            self.log.warning(
                "%s is not taken from default_args. Pass it to this task, if it is meant for it.", name
            )
        documents = documents_of(self.manifest)
        site = self._site_given()
        options = on_site(parse_options(self._job_options()), documents, site, self.pod_spec)
        options = or_default_queue(options, documents)
        planning = partial(plan_trainjob, api, namespace, max_restarts=self.max_restarts)
        plan = await planning(self._with_code(options), documents)
        if not self._is_unresolved():
            return plan
        return await planning(self._resolving(options, plan, site or Site()), [])

    def _arguments(self) -> Object:
        return super()._arguments() | {"files": self._digest(self._own_files)}
