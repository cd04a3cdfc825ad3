"""What we send, judged strictly by a real API server with each project's own CRDs."""

import pytest

from airflow_trainer_provider._cluster.api import ApiError, NotFoundError
from airflow_trainer_provider._cluster.planning import JobPlan
from airflow_trainer_provider._cluster.resources import BY_KIND
from airflow_trainer_provider._manifests import offline, queues, restarts, trainjob
from airflow_trainer_provider._manifests.configmaps import files_config_map
from airflow_trainer_provider._manifests.dialects import Dialect, detect_dialect, translate
from airflow_trainer_provider._manifests.loading import clean, parse_documents
from airflow_trainer_provider._manifests.options import parse_options
from airflow_trainer_provider._manifests.runtimes import build_runtime
from airflow_trainer_provider._manifests.structure import merge
from airflow_trainer_provider._objects import dig, name_of
from airflow_trainer_provider.exceptions import InvalidInputError
from tests.manifests import guides, samples
from tests.manifests.samples import job, patch
from tests.support.sandbox import condition, wait_until

pytestmark = pytest.mark.cluster

CRD = "CustomResourceDefinition"
TARGETS = {"targetJobs": [{"name": "node"}]}
ZONE = {"nodeSelector": {"zone": "a"}}
AS_USER = {"securityContext": {"runAsUser": 500}}


class Server:
    def __init__(self, admin):
        self.admin = admin

    def install(self, release, *kinds):
        chosen = [
            crd
            for kind, crd in samples.crds(release).items()
            if kind in BY_KIND and kind in (kinds or [kind])
        ]
        for crd in chosen:
            self.admin.delete(CRD, "", name_of(crd))
            wait_until(lambda crd=crd: not self.admin.get(CRD, "", name_of(crd)), "the old CRD to go")
            self.admin.request("POST", self.admin.path(CRD), crd)
        for crd in chosen:
            wait_until(
                lambda crd=crd: condition(self.admin.get(CRD, "", name_of(crd)), "Established"), "a CRD"
            )

    def accept(self, obj):
        """The object as it would be stored."""
        resource, version = BY_KIND[obj["kind"]], obj["apiVersion"]
        scope = "/namespaces/default" if resource.namespaced else ""
        path = f"/{'apis' if resource.group else 'api'}/{version}{scope}/{resource.plural}"
        obj = merge(obj, {"metadata": {"namespace": None}})
        return self.admin.request("POST", f"{path}?dryRun=All&fieldValidation=Strict", obj)

    def trainer_schema(self):
        try:
            return self.admin.request("GET", f"/openapi/v3/apis/{samples.TRAINER}")
        except NotFoundError:
            return {}


@pytest.fixture(scope="module")
def server(bare_api_server):
    return Server(bare_api_server.admin())


@pytest.fixture(scope="module", params=Dialect)
def dialect(request, server):
    server.install(f"trainer-{samples.RELEASES[request.param]}")
    return request.param


def test_the_dialect_is_told_from_the_served_schema(server, dialect):
    crd = samples.crds(f"trainer-{samples.RELEASES[dialect]}")["TrainJob"]
    expected = samples.field_paths(
        crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    )

    def published():
        document = server.trainer_schema()
        schema = dig(
            document, "components", "schemas", "org.kubeflow.trainer.v1alpha1.TrainJob", "properties", "spec"
        )
        return schema and samples.field_paths(schema) == expected and document

    assert detect_dialect(wait_until(published, "the schema to be published")) == dialect


def test_the_same_arguments_are_accepted_by_every_version(server, dialect):
    options = parse_options(samples.EVERY_ARGUMENT)
    runtime = trainjob.wanted_runtime(options, [])
    server.accept(files_config_map(options.files))
    server.accept(translate(runtime, dialect))
    server.accept(translate(trainjob.build_trainjob(options, [], runtime), dialect))


def test_a_job_that_restarts_and_avoids_a_node_is_accepted_by_every_version(server, dialect):
    options = parse_options(samples.EVERY_ARGUMENT | {"files": {}})
    runtime = restarts.restarting(trainjob.wanted_runtime(options, []), 3)
    made = trainjob.build_trainjob(options, [], runtime)
    server.accept(files_config_map(restarts.add_launcher(made)))
    plan = JobPlan(translate(made, dialect), runtime, [translate(runtime, dialect)], dialect).avoiding(
        ["bad"]
    )
    assert "NotIn" in str([server.accept(obj) for obj in (*plan.prerequisites, plan.job)])


def test_a_manifest_of_any_version_is_accepted_once_translated_and_only_then(server, dialect):
    written = {
        ("2.0",): job(
            labels={"a": "b"}, podSpecOverrides=[TARGETS | ZONE], trainer={"numProcPerNode": "auto"}
        ),
        ("2.1",): job(annotations={"a": "b"}, podTemplateOverrides=[TARGETS | {"spec": ZONE}]),
        ("2.2", "2.3"): job(runtimePatches=[patch(ZONE)]),
        ("2.0", "2.1"): samples.runtime(policy={"torch": {"numProcPerNode": "auto"}}),
        tuple(Dialect): samples.initializer_runtime(),
    }
    for native, obj in written.items():
        stored = server.accept(translate(obj, dialect))
        server.accept(translate(clean(stored), dialect))
        if dialect not in native:
            with pytest.raises(ApiError, match="unknown field"):
                server.accept(obj)


def test_translation_refuses_just_what_the_version_lacks(server, dialect):
    newest = [
        job(activeDeadlineSeconds=60),
        job(runtimePatches=[patch({"imagePullSecrets": [{"name": "r"}]})]),
        job(runtimePatches=[patch({"affinity": {"nodeAffinity": {}}})]),
        job(runtimePatches=[patch(ZONE, metadata={"labels": {"a": "b"}})]),
        job(runtimePatches=[patch(AS_USER)]),
        job(runtimePatches=[patch({"containers": [{"name": "node", **AS_USER}]})]),
        job(runtimePatches=[patch({"terminationGracePeriodSeconds": 5})]),
        build_runtime(image="i", pod_group_policy={"volcano": {}}),
        build_runtime(image="i", framework="jax"),
        build_runtime(image="i", framework="xgboost"),
        samples.runtime(policy={"torch": {"envInjection": {}}}),
        samples.mpi_runtime(),
    ]
    refused = 0
    for obj in newest:
        try:
            translated = translate(obj, dialect)
        except InvalidInputError:
            refused += 1
        else:
            server.accept(translated)
    assert refused == {"2.0": 11, "2.1": 7, "2.2": 2, "2.3": 0}[dialect]


@pytest.mark.parametrize("version", queues.VERSIONS)
def test_a_queue_is_accepted_by_both_of_kueues_apis(server, version):
    server.install("kueue-v0.17.0", "ResourceFlavor", "ClusterQueue", "LocalQueue")
    spot = {"quota": {"nvidia.com/gpu": 8}, "node_labels": {"spot": True}, "tolerations": [{"key": "spot"}]}
    options = queues.parse_queue_options(
        {
            "name": "team",
            "flavors": {"spot": spot, "cpu": {"quota": {"cpu": 8}}},
            "cohort": "all",
            "preemption": True,
        }
    )
    for obj in queues.build_queue(options, "ml", version):
        server.accept(obj)


def test_each_manifest_in_the_guides_is_accepted_or_its_defect_is_named(server):
    for release in ("trainer-v2.2.0", "pytorchjob-v1.9.3", "kuberay-v1.5.0"):
        server.install(release)
    defects, accepted = {}, []
    texts = guides.manifests(filled=True)
    for name, text in texts.items():
        try:
            [obj] = parse_documents(text, name)
        except InvalidInputError as error:
            defects[name] = str(error)
            continue
        if errors := [str(found) for found in offline.validate(obj, []) if found.severity == "error"]:
            defects[name] = "\n".join(errors)
        else:
            accepted += [server.accept(each)["kind"] for each in offline.render(obj, [], Dialect.V2_2)]
    expected = {
        "alauda-2": "shutdownAfterJobFinishes",
        "ncloud-2": "Write 1814400",
        "ncloud-3": "elasticPolicy",
    }
    assert defects.keys() == expected.keys()
    assert all(words in defects[name] for name, words in expected.items())
    assert len(accepted) == len(texts) - len(expected) == 11
