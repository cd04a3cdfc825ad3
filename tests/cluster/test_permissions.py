import pytest
import yaml

from airflow_trainer_provider._cluster.permissions import ROLES, Permission
from airflow_trainer_provider._cluster.refusals import status_error
from tests.support.rbac import RBAC


def test_the_table_is_the_shipped_file():
    shipped = {
        (role["kind"], role["metadata"]["name"]): {
            Permission(verb, resource, group)
            for rule in role["rules"]
            for group in rule["apiGroups"]
            for resource in rule["resources"]
            for verb in rule["verbs"]
        }
        for role in yaml.safe_load_all(RBAC.read_text())
    }
    assert {(role.kind, role.name): set(role.permissions) for role in ROLES} == shipped


@pytest.mark.parametrize(
    ("verb", "resource", "group", "namespace", "fix"),
    [
        ("list", "jobs", "batch", "ml", 'the Role "airflow-trainer" '),
        ("get", "pods/log", "", "ml", 'the Role "airflow-trainer" '),
        ("create", "jobs", "batch", "ml", 'the Role "airflow-trainer-workloads"'),
        ("watch", "rayclusters", "ray.io", "ml", 'the Role "airflow-trainer-workloads"'),
        ("get", "localqueues", "kueue.x-k8s.io", "ml", 'ClusterRole "airflow-trainer-queues"'),
        ("get", "clustertrainingruntimes", "trainer.kubeflow.org", "", 'ClusterRole "airflow-trainer" '),
        ("list", "trainjobs", "trainer.kubeflow.org", "", 'ClusterRole "airflow-trainer-runtimes"'),
        ("create", "pods/eviction", "", "ml", 'the Role "airflow-trainer-restarts"'),
        ("delete", "secrets", "", "ml", "Ask the cluster's administrator"),
    ],
)
def test_a_refusal_names_the_least_role_that_would_do(verb, resource, group, namespace, fix):
    where = f' in the namespace "{namespace}"' if namespace else " at the cluster scope"
    message = f'forbidden: User "u" cannot {verb} resource "{resource}" in API group "{group}"{where}'
    assert fix in str(status_error({"code": 403, "message": message}))
