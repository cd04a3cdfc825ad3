"""A job that is kept off some nodes. test_api_server.py has every Trainer's schema judge it."""

import copy

import pytest

from airflow_trainer_provider._cluster.planning import JobPlan
from airflow_trainer_provider._manifests import structure
from airflow_trainer_provider._manifests.dialects import Dialect, translate, with_patches
from airflow_trainer_provider._manifests.runtimes import build_runtime, content_named
from airflow_trainer_provider._objects import dig, name_of
from airflow_trainer_provider._sandbox.objects import NODE
from tests.manifests import samples
from tests.support.sandbox import condition, wait_until

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": {}}]}


def label(key, value):
    return {"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}


def off(*nodes):
    return {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": [n]} for n in nodes]}


def requiring(*terms, **others):
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}, **others}}}


def planned(runtime, *documents, dialect=Dialect.V2_2, **arguments):
    job = translate(samples.built(runtime, *documents, **arguments), dialect)
    return JobPlan(job, runtime, [], dialect)


def affinities(plan):
    pods = map(structure.pod_of, structure.patched_jobs(with_patches(plan.job), plan.runtime))
    return [{"affinity": pod["affinity"]} for pod in pods]


@pytest.mark.parametrize("kind", structure.WORKLOAD_KINDS)
def test_every_kind_keeps_its_own_terms(kind):
    own = requiring(label("zone", "a"), {}, off("mine"), **PREFERRED)
    plan = JobPlan(samples.workload(kind, samples.pod("pytorch", own)))
    before = copy.deepcopy(plan)

    [(_, template)] = structure.pod_templates(plan.avoiding(["b", "a", "b"]).job)

    wanted = requiring(label("zone", "a") | off("a", "b"), {}, off("mine", "a", "b"), **PREFERRED)
    assert template["spec"]["affinity"] == wanted["affinity"]
    assert plan == before == plan.avoiding([])


@pytest.mark.parametrize("dialect", Dialect)
def test_every_pod_of_a_trainjob_keeps_its_runtimes_terms(dialect):
    runtime = samples.runtime(
        samples.replicated_job("launcher", spec=requiring(label("zone", "a"), **PREFERRED)),
        samples.replicated_job("node", step=None),
    )
    plan = planned(runtime, dialect=dialect).avoiding(["bad"])

    assert affinities(plan) == [
        requiring(label("zone", "a") | off("bad"), **PREFERRED),
        requiring(off("bad")),
    ]
    reference = plan.job["spec"]["runtimeRef"]
    assert (reference["kind"], reference["name"]) == (plan.runtime["kind"], name_of(plan.runtime))
    # Trainer 2.0 takes an affinity only from a runtime, and the cluster's own is not ours to change.
    assert [each["kind"] for each in plan.prerequisites] == ["TrainingRuntime"] * (dialect == "2.0")


@pytest.mark.parametrize("dialect", list(Dialect)[1:])
def test_a_jobs_own_terms_still_win_over_its_runtimes(dialect):
    runtime = samples.runtime(samples.replicated_job(spec=requiring(label("zone", "a"))))
    job = samples.job(runtimePatches=[samples.patch(requiring(label("zone", "b")))])
    plan = planned(runtime, job, dialect=dialect).avoiding(["bad"])
    assert affinities(plan) == [requiring(label("zone", "b") | off("bad"))]


@pytest.mark.cluster
def test_the_scheduler_obeys_both_once_kueue_has_admitted_the_job(namespace):
    queue = namespace.flavored_queue(nodeLabels={"kubernetes.io/os": "linux"})
    cases = {"avoided": (NODE, NODE), "elsewhere": (NODE, "other"), "own-term": ("absent", "other")}
    for name, (wanted, node) in cases.items():
        term = label("kubernetes.io/hostname", wanted)
        runtime = content_named(build_runtime(image="any", pod_spec=requiring(term)))
        namespace.apply(runtime)
        plan = planned(runtime, name=name, command=["true"], queue_name=queue, resources_per_node={"cpu": 1})
        namespace.apply(plan.avoiding([node, "third"]).job)

    def verdict(name):
        for pod in namespace.list("Pod", f"jobset.sigs.k8s.io/jobset-name={name}"):
            assert pod["spec"]["nodeSelector"] == {"kubernetes.io/os": "linux"}  # Kueue's patch.
            for each in dig(pod, "status", "conditions", default=[]):
                if each["type"] == "PodScheduled":
                    return each.get("message") or pod["spec"]["nodeName"]
        return None

    verdicts = {name: wait_until(lambda name=name: verdict(name), "the scheduler") for name in cases}
    assert verdicts.pop("elsewhere") == NODE
    assert all("didn't match Pod's node affinity" in said for said in verdicts.values()), verdicts
    assert all(condition(workload, "Admitted") for workload in namespace.list("Workload"))
