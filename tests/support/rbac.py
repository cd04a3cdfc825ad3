"""Gives a service account the Roles that we ship, so that tests hold no more rights than users do."""

import uuid
from pathlib import Path

import yaml

from tests.support.sandbox import wait_until

RBAC = Path(__file__).parents[2] / "docker" / "rbac.yaml"
_GROUP = "rbac.authorization.k8s.io"


def least_privileged(namespace, *, also=(), without=()):
    """Make an account and return its name. `without` takes away (verb, resource) pairs."""
    account = f"airflow-{uuid.uuid4().hex[:6]}"
    namespace.token(account)
    for role in yaml.safe_load_all(RBAC.read_text()):
        if role["metadata"]["name"] not in ("airflow-trainer", "airflow-trainer-restarts", *also):
            continue
        name = f"{role['metadata']['name']}-{account}"
        rules = [
            {**rule, "resources": [resource], "verbs": verbs}
            for rule in role["rules"]
            for resource in rule["resources"]
            if (verbs := [verb for verb in rule["verbs"] if (verb, resource) not in without])
        ]
        if not rules:
            continue
        namespace.apply({**role, "metadata": {"name": name}, "rules": rules})
        namespace.apply(
            {
                "apiVersion": f"{_GROUP}/v1",
                "kind": f"{role['kind']}Binding",
                "metadata": {"name": name},
                "roleRef": {"apiGroup": _GROUP, "kind": role["kind"], "name": name},
                "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": namespace.name}],
            }
        )
        wait_until(lambda rule=rules[-1]: _may(namespace, account, rule), "the binding to take effect")
    return account


def _may(namespace, account, rule):
    resource, _, subresource = rule["resources"][0].partition("/")
    attributes = {
        "namespace": namespace.name,
        "group": rule["apiGroups"][0],
        "resource": resource,
        "subresource": subresource,
        "verb": rule["verbs"][-1],
    }
    spec = {"user": f"system:serviceaccount:{namespace.name}:{account}", "resourceAttributes": attributes}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    return namespace.admin.request("POST", path, {"spec": spec})["status"]["allowed"]
