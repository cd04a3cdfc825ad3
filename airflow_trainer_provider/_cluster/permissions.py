"""The roles in docker/rbac.yaml, so that a refusal and `doctor` can name the one that is missing."""

from typing import NamedTuple


class Permission(NamedTuple):
    verb: str
    resource: str
    group: str

    def __str__(self) -> str:
        return f"{self.verb} {self.resource}.{self.group}".removesuffix(".")


class Role(NamedTuple):
    kind: str
    name: str
    purpose: str
    rules: dict[str, str]  # Verbs, by resource.group.

    def __str__(self) -> str:
        return f'{self.kind} "{self.name}"'

    @property
    def permissions(self) -> list[Permission]:
        return [
            Permission(verb, *resource.partition(".")[::2])
            for resource, verbs in self.rules.items()
            for verb in verbs.split()
        ]


_RUN = "get list watch create patch delete"

LEAST = Role(
    "Role",
    "airflow-trainer",
    "run TrainJobs",
    {
        "trainjobs.trainer.kubeflow.org": _RUN,
        "trainingruntimes.trainer.kubeflow.org": "get list create patch delete",
        "configmaps": "list create patch delete",
        "persistentvolumeclaims": "get",
        "jobsets.jobset.x-k8s.io": "get list watch",
        "jobs.batch": "list watch",
        "workloads.kueue.x-k8s.io": "list watch",
        "localqueues/pendingworkloads.visibility.kueue.x-k8s.io": "get",
        "pods": "list watch",
        "pods/log": "get",
        "events": "list",
        "namespaces": "get",
    },
)
FLAVOR_READER = Role(
    "ClusterRole",
    "airflow-trainer-flavors",
    "see whether a queue keeps a job's tolerations",
    {f"{plural}.kueue.x-k8s.io": "get" for plural in ("resourceflavors", "clusterqueues", "localqueues")},
)
ROLES = (
    LEAST,
    Role(
        "Role",
        "airflow-trainer-workloads",
        "run other kinds of job",
        {
            "jobs.batch": _RUN,
            "jobsets.jobset.x-k8s.io": _RUN,
            "pytorchjobs.kubeflow.org": _RUN,
            "rayjobs.ray.io": _RUN,
            "rayclusters.ray.io": _RUN,
        },
    ),
    Role(
        "ClusterRole",
        "airflow-trainer",
        "use ClusterTrainingRuntimes",
        {"clustertrainingruntimes.trainer.kubeflow.org": "get list"},
    ),
    Role(
        "ClusterRole",
        "airflow-trainer-runtimes",
        "create and collect ClusterTrainingRuntimes",
        {
            "clustertrainingruntimes.trainer.kubeflow.org": "get list create patch delete",
            "trainjobs.trainer.kubeflow.org": "list",
        },
    ),
    Role(
        "ClusterRole",
        "airflow-trainer-queues",
        "create queues",
        {
            "resourceflavors.kueue.x-k8s.io": "get create patch",
            "clusterqueues.kueue.x-k8s.io": "get create patch",
            "localqueues.kueue.x-k8s.io": "get list create patch",
        },
    ),
    FLAVOR_READER,
    Role(
        "Role",
        "airflow-trainer-restarts",
        "restart a job without losing its admission",
        {"pods/eviction": "create"},
    ),
    Role("Role", "airflow-trainer-lost-pods", "use force_delete_lost_pods", {"pods": "delete"}),
)


def role_granting(permission: Permission, *, in_namespace: bool) -> Role | None:
    """The first of the roles that would do."""
    wide_enough = (role for role in ROLES if in_namespace or role.kind == "ClusterRole")
    return next((role for role in wide_enough if permission in role.permissions), None)
