"""Creates a TrainingRuntime or ClusterTrainingRuntime."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from airflow.sdk import BaseOperator

from airflow_trainer_provider._airflow.arguments import spending_no_retries
from airflow_trainer_provider._airflow.backend import Backend
from airflow_trainer_provider._airflow.session import Session
from airflow_trainer_provider._cluster.api import Api
from airflow_trainer_provider._cluster.pod_security import fit_to_namespace
from airflow_trainer_provider._cluster.shared_objects import ensure
from airflow_trainer_provider._manifests.loading import pick
from airflow_trainer_provider._manifests.runtimes import build_runtime, content_named
from airflow_trainer_provider._manifests.structure import RUNTIME_KINDS
from airflow_trainer_provider._objects import Object, dig, name_of
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.operators._documents import Manifest, documents_of
from airflow_trainer_provider.operators._templating import TextSafeTemplates

if TYPE_CHECKING:
    from airflow.sdk import Context

_RUNTIME_ARGUMENTS = (
    "image",
    "framework",
    "num_nodes",
    "command",
    "args",
    "env",
    "resources_per_node",
    "pod_spec",
)


class TrainingRuntimeOperator(TextSafeTemplates, BaseOperator):
    """Create a runtime from a manifest or a few arguments, and return a reference to it for TrainJobOperator.

    Its name ends in a hash of its content. So running this again, or many times at once, changes nothing, and an
    edit makes a new runtime instead of breaking the jobs that are queued on the old one.

    :param manifest: A runtime for any Trainer from 2.0 to 2.3: a dict, YAML, or the name of a YAML file.
    :param name: The start of its name.
    :param kind: By default the manifest's, or else TrainingRuntime.
    :param framework: "torch" (the default), "jax", "xgboost" or "plain".
    :param pod_spec: Part of a Pod spec, laid over the generated one. Its container is called `node`.
    """

    template_fields: Sequence[str] = (
        "manifest",
        "name",
        "namespace",
        "kubernetes_conn_id",
        *_RUNTIME_ARGUMENTS,
    )
    ui_color = "#e8f0e0"

    def __init__(
        self,
        *,
        manifest: Manifest = None,
        name: str | None = None,
        kind: Literal["TrainingRuntime", "ClusterTrainingRuntime"] | None = None,
        image: str | None = None,
        framework: str | None = None,
        num_nodes: int | str | None = None,
        command: Sequence[str] | None = None,
        args: Sequence[str] | None = None,
        env: Mapping[str, Any] | None = None,
        resources_per_node: Mapping[str, Any] | None = None,
        pod_spec: Mapping[str, Any] | None = None,
        namespace: str | None = None,
        kubernetes_conn_id: str | None = "kubernetes_default",
        backend: Literal["kubernetes", "local"] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.manifest = manifest
        self.name = name
        self.kind = kind
        self.image = image
        self.framework = framework
        self.num_nodes = num_nodes
        self.command = command
        self.args = args
        self.env = env
        self.resources_per_node = resources_per_node
        self.pod_spec = pod_spec
        self.namespace = namespace
        self.kubernetes_conn_id = kubernetes_conn_id
        self.backend = backend

    def execute(self, context: "Context") -> Object:
        # Not at the top, where every parse of a DAG would pay for it.
        from airflow_trainer_provider._cluster.planning import checked, served_dialect

        with spending_no_retries(), Session(Backend.choose(self.backend, self.kubernetes_conn_id)) as session:
            runtime = content_named(self._runtime())
            namespace = session.namespace(self.namespace or dig(runtime, "metadata", "namespace"))

            async def create(api: Api) -> Object:
                fitted = await fit_to_namespace(api, namespace, runtime)
                return await ensure(api, namespace, checked(fitted, await served_dialect(api)))

            created = session.persist(create)
        self.log.info("%s %s is ready.", created["kind"], name_of(created))
        namespace = dig(created, "metadata", "namespace")
        return {"format": 1, "kind": created["kind"], "namespace": namespace, "name": name_of(created)}

    def _runtime(self) -> Object:
        given = {key: value for key in _RUNTIME_ARGUMENTS if (value := getattr(self, key)) is not None}
        if self.manifest is None:
            return build_runtime(
                image=given.pop("image", None), **given, name=self.name, kind=self.kind or "TrainingRuntime"
            )
        if given:
            raise InvalidInputError(
                f"A runtime has a manifest or arguments, not both. Move {', '.join(given)} into the manifest."
            )
        runtime = pick(documents_of(self.manifest), RUNTIME_KINDS, "The manifest")
        metadata = runtime.get("metadata", {}) | ({"name": self.name} if self.name else {})
        return runtime | {"kind": self.kind or runtime["kind"], "metadata": metadata}
