"""What Airflow reads to list and configure this provider."""

from typing import Any

_PACKAGE = "airflow_trainer_provider"
_INTEGRATION = "Kubeflow Trainer"
_PLACEHOLDERS = "It may hold {kind}, {namespace}, {name}, {dag_id}, {run_id}, {task_id} and {map_index}."


def _setting(description: str, default: str | None = None, kind: str = "string") -> dict[str, Any]:
    return {
        "description": description,
        "default": default,
        "type": kind,
        "example": None,
        "version_added": "0.1.0",
    }


SETTINGS = {
    "backend": _setting(
        'Where jobs run: "kubernetes", or "local" for processes on this machine.', "kubernetes"
    ),
    "namespace": _setting("The namespace for tasks that name none. By default, the connection's."),
    "queue_name": _setting("The Kueue LocalQueue for jobs that name none. Without it, they bypass Kueue."),
    "deployment": _setting(
        "Tells this Airflow's jobs from another's in the same namespace. By default, [api] base_url."
    ),
    "api_patience": _setting(
        "Seconds for which creating or deleting a job is retried while Kubernetes is away.", "900", "float"
    ),
    "defer_after": _setting(
        "Seconds that a deferrable task waits on its worker first, as a short job ends sooner than a deferral.",
        "10",
        "float",
    ),
    "local_home": _setting("The local backend's jobs and volumes. By default, $AIRFLOW_HOME/trainer."),
    "mlflow_url": _setting(f"Where a task's MLflow button leads. {_PLACEHOLDERS}"),
    "grafana_url": _setting(f"Where a task's Grafana button leads. {_PLACEHOLDERS}"),
}


def get_provider_info() -> dict[str, Any]:
    def modules(name: str) -> list[dict[str, Any]]:
        return [{"integration-name": _INTEGRATION, "python-modules": [f"{_PACKAGE}.{name}"]}]

    return {
        "package-name": "airflow-trainer-provider",
        "name": _INTEGRATION,
        "description": "Run LLM training on Kubernetes with Kubeflow Trainer and Kueue.",
        "integrations": [
            {
                "integration-name": _INTEGRATION,
                "external-doc-url": "https://www.kubeflow.org/docs/components/trainer/",
                "tags": ["software"],
            }
        ],
        "operators": modules("operators"),
        "sensors": modules("sensors"),
        "triggers": modules("triggers"),
        "task-decorators": [{"name": "trainjob", "class-name": f"{_PACKAGE}.decorators.trainjob_task"}],
        "extra-links": [
            f"{_PACKAGE}.operators._links._{name}Link" for name in ("Training", "MLflow", "Grafana")
        ],
        "config": {"trainer": {"description": "Settings of airflow-trainer-provider.", "options": SETTINGS}},
    }
