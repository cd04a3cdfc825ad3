"""The tasks that `Pipeline` makes, and when it finds a mistake. test_composed.py runs them."""

import pytest
from airflow.sdk import DAG, Asset, task
from airflow.sdk.execution_time.context import OutletEventAccessors
from kubernetes.client import V1Toleration

from airflow_trainer_provider._airflow.compat import AirflowFailException
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines import Pipeline, Script, Site, sweep
from tests.pipelines.conftest import rendered

MODEL, DATA = "org/model", "sample"
SCRIPT = Script(
    image="mine", command=["torchrun", "train.py"], code="git+https://host/repo", requirements=["trl"]
)


def build(compose, params=None, **arguments):
    with DAG("dag", params=params) as dag:
        compose(Pipeline(**{"pvc": "work", **arguments}))
    return dag


def tuned(p, engine="llamafactory", **more):
    return p.export(p.train(engine, MODEL, DATA, **more))


def test_addresses_are_fetched_and_outputs_are_passed_on():
    def compose(p):
        chats = p.prepare_dataset(DATA)
        first = p.train("megatron", p.convert(MODEL), chats)
        scores = p.evaluate(
            p.train("llamafactory", first, "s3://data", task_id="second"), chats, baseline=MODEL
        )
        p.gate(scores, better=["validation_loss"]) >> p.publish(first, "s3://models")

    dag = build(compose)
    sources = {
        name: {key: each.operator.task_id for key, each in dag.get_task(name).inputs.items()}
        for name in ("train", "second", "evaluate", "publish")
    }
    assert sources == {
        "train": {
            "model": "fetch_model",
            "dataset": "prepare_dataset",
            "tokens": "preprocess",
            "converted": "convert",
        },
        "second": {
            "model": "second_export",
            "dataset": "second_prepare_dataset",
            "tokens": "second_preprocess",
        },
        "evaluate": {"tuned": "export", "base": "fetch_baseline", "dataset": "prepare_dataset"},
        "publish": {"model": "export__1"},
    }
    assert "gate" in dag.get_task("publish").upstream_task_ids


def test_each_step_has_its_own_resources_queue_and_image(planned):
    def compose(p):
        checkpoint = p.train("llamafactory", p.fetch_model(MODEL, image="mover"), DATA, queue_name="gpus")
        p.evaluate(p.export(checkpoint), resources={"nvidia.com/gpu": 1, "memory": "99Gi"}, image="judge")
        p.prune(keep=[checkpoint])

    dag = build(compose, site=Site(queue_name="cpus", step_resources={"cpu": 32, "memory": "420Gi"}))
    jobs = {name: planned(dag, name) for name in dag.task_ids}

    def of(name):
        job = jobs[name]
        return job.limits, job.plan.job["metadata"]["labels"].popitem()[1], job.pod["containers"][0]["image"]

    little, engine = {"cpu": "4", "memory": "8Gi"}, "hiyouga/llamafactory:0.9.5"
    assert of("fetch_model") == (little, "cpus", "mover")
    assert of("train_lookup") == (little, "gpus", engine)
    assert of("train") == ({"nvidia.com/gpu": "1"}, "gpus", engine)
    assert of("export") == ({"cpu": "32", "memory": "420Gi"}, "cpus", engine)
    assert of("evaluate") == ({"cpu": "32", "memory": "99Gi", "nvidia.com/gpu": "1"}, "cpus", "judge")
    assert of("prune") == (little, "cpus", "python:3.12-slim")
    assert "NVIDIA_VISIBLE_DEVICES" not in jobs["evaluate"].env


def test_a_steps_keywords_win_over_the_site_which_wins_over_default_args(planned):
    def settings(who):
        pod = {"pod_spec": {"dnsConfig": {"searches": [who]}}, "service_account": who}
        return pod | {"env": {"WHO": who}, "node_selector": {"pool": who}}

    with DAG("dag", default_args=settings("dag")) as dag:
        tuned(Pipeline(pvc="work", site=Site(**settings("site"))), **settings("step"))
    for name, who in {"train": "step", "export": "site"}.items():
        job = planned(dag, name)
        found = job.env["WHO"], job.pod["nodeSelector"]["pool"], job.pod["serviceAccountName"]
        assert {*found, *job.pod["dnsConfig"]["searches"]} == {who}


def test_added_tasks_have_their_steps_queue_and_fetch_in_the_pipelines_image(planned):
    def compose(p):
        first = p.train(SCRIPT, MODEL, DATA, queue_name="q", secret_env={"PIP_INDEX_URL": "pip/url"})
        second = p.train("megatron", MODEL, DATA, queue_name="q")
        p.evaluate(first, baseline=second, task_id="compare", queue_name="q")
        for source in (second, MODEL):
            p.export(source, format="gguf", image="llama", queue_name="q")

    dag = build(compose, image="tools")
    jobs = {name: planned(dag, name) for name in dag.task_ids}
    fetching = {
        job.pod["containers"][0]["image"]
        for name, job in jobs.items()
        if name.startswith(("fetch", "prepare"))
    }

    assert {job.plan.job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] for job in jobs.values()} == {"q"}
    assert fetching == {"tools"}
    assert {name for name, job in jobs.items() if "PIP_INDEX_URL" in job.env} == {
        "install_requirements",
        "train",
    }


def test_a_baseline_is_read_when_the_model_is_ready_and_again_when_its_training_is_cleared():
    dag = build(lambda p: p.evaluate(tuned(p), baseline="s3://models/production"))
    assert "fetch_baseline" in dag.get_task("train").get_flat_relative_ids(upstream=False)


def test_an_evaluations_own_variables_are_part_of_its_key(planned):
    dag = build(lambda p: p.evaluate(MODEL, command=["judge"], env={"JUDGE": "{{ params.by }}"}), {"by": "a"})
    assert planned(dag, "evaluate").settings != planned(dag, "evaluate", by="b").settings


@pytest.mark.parametrize(
    ("compose", "message"),
    [
        (lambda p: p.fetch_model("sample"), "model: The sample is a dataset"),
        (lambda p: p.prepare_dataset(DATA, validation_split=2), "validation_split"),
        (lambda p: p.prepare_dataset(""), "dataset: is missing"),
        (lambda p: p.fetch_model(MODEL, resources={"memory": "lots"}), "memory"),
        (lambda p: p.convert(MODEL, engine="llamafactory"), "Drop convert"),
        (lambda p: tuned(p, training={"epochs": "{{ params.n }}", "sed": 1}), "Did you mean seed"),
        (lambda p: tuned(p, training={"report_to": ["comet"]}), "report_to"),
        (
            lambda p: tuned(p, training={"global_batch_size": 6}, num_nodes=4),
            r"multiple of 4.*the task train",
        ),
        (lambda p: tuned(p, resources={"nvidia.com/gpu": 8}), "the site says how many"),
        (lambda p: p.train("megatron", p.prepare_dataset(DATA), DATA), "model: is a dataset"),
        (lambda p: p.export(p.fetch_model(MODEL)), "must be a checkpoint"),
        (lambda p: p.export("pvc://checkpoint"), "give its engine and its base model"),
        (lambda p: p.export("s3://checkpoint", engine="megatron", model=MODEL), "Give a pvc:// address"),
        (lambda p: p.export(p.convert(MODEL), step=-1), "step"),
        (lambda p: p.export(p.convert(MODEL), format="adapter"), "makes no adapter"),
        (lambda p: p.export(p.convert(MODEL), quantize="Q8_0"), "only the last takes quantize"),
        (lambda p: p.export(MODEL, format="gguf"), "holds llama.cpp"),
        (lambda p: p.export(MODEL, format="gguf", image="mine", quantize="Q9"), "Try Q4_K_M"),
        (
            lambda p: p.evaluate(p.export(p.train("llamafactory", MODEL, DATA), format="adapter")),
            "is an adapter",
        ),
        (lambda p: p.evaluate(MODEL), "nothing to measure"),
        (lambda p: p.evaluate(MODEL, benchmarks=["a,b"]), "List each task by itself"),
        (lambda p: p.evaluate(MODEL, command=["sh", "-c", "echo {{ params.n }}"]), "with no template"),
        (lambda p: p.evaluate(MODEL, command=["true"], code="absent"), "absent does not exist"),
        (
            lambda p: p.evaluate(MODEL, command=["true"], requirements=["a @ https://me:hunter22@host/a"]),
            "password",
        ),
        (lambda p: p.gate(p.evaluate(tuned(p), benchmarks=["gsm8k"]), better=["gsm8"]), "Did you mean gsm8k"),
        (lambda p: p.gate(p.evaluate(MODEL, DATA), better=["train_loss"]), "has no baseline"),
        (lambda p: p.gate(p.evaluate(tuned(p), baseline=False), better=["train_loss"]), "has no baseline"),
        (lambda p: p.gate(p.evaluate(MODEL, DATA)), "needs a condition"),
        (lambda p: p.gate(tuned(p), better=["x"]), "must be an evaluation"),
        (lambda p: p.evaluate(MODEL, DATA, num_nodes=2), "num_nodes: the step evaluate decides it"),
        (lambda p: p.publish(MODEL, ""), "destination: is empty"),
        (lambda p: p.prune(kinds=["models"]), "kinds"),
        (lambda p: Pipeline(pvc="other").publish(tuned(p), "s3://models"), "lies on the PVC work"),
    ],
)
def test_a_mistake_in_a_literal_fails_when_the_dag_is_parsed(compose, message):
    with pytest.raises(InvalidInputError, match=message) as refusal:
        build(compose)
    assert "hunter22" not in str(refusal.value)


@pytest.mark.parametrize(
    ("destination", "message"),
    [("{{ params.to }}", "has no scheme"), ("s3://{{ params.ot }}", "has no attribute 'ot'")],
)
def test_a_mistake_in_the_last_steps_template_fails_the_first_task_without_a_retry(destination, message):
    first = rendered(build(lambda p: p.publish(tuned(p), destination), {"to": "models/tuned"}), "fetch_model")
    with pytest.raises(AirflowFailException, match=rf"{message}.*\(in the task publish\)"):
        first.execute(first.context)


def test_what_only_a_later_task_can_know_is_left_to_it(planned):
    def compose(p):
        p.publish(
            tuned(p, training={"seed": task(lambda: 1, task_id="seed")()}), "{{ ti.xcom_pull('where') }}"
        )

    assert planned(build(compose), "fetch_model").settings["source"] == MODEL


@pytest.mark.parametrize(
    ("outputs", "source"),
    [({"path": "models/a"}, "pvc://models/a"), ({"destination": "s3://models/a"}, "s3://models/a")],
)
def test_any_tasks_result_stands_for_where_its_model_is(planned, outputs, source):
    assert (
        planned(build(lambda p: p.fetch_model({"outputs": outputs})), "fetch_model").settings["source"]
        == source
    )


def test_a_kept_checkpoint_is_exported_with_no_training_task(planned):
    dag = build(lambda p: p.export("pvc://saved", step="{{ 2 * 100 }}", engine="llamafactory", model=MODEL))
    assert dag.task_ids == ["fetch_model", "export"]
    assert planned(dag, "export").settings.items() >= {"checkpoint": "saved", "step": 200}.items()


def test_training_gets_only_the_credentials_that_its_trackers_need(planned):
    site = Site(
        secret_env={"PIP_INDEX_URL": "pip/url"}, tolerations=[V1Toleration(key="gpu", operator="Exists")]
    )
    dag = build(lambda p: tuned(p, training={"report_to": ["wandb"]}), secret="keys", site=site)

    def secrets(name):
        return {key for key, value in planned(dag, name).env.items() if "secretKeyRef" in str(value)}

    assert secrets("train") == {"PIP_INDEX_URL", "WANDB_API_KEY", "CA_CERTIFICATE"}
    assert secrets("train_lookup") == secrets("export") == {"PIP_INDEX_URL"}
    assert planned(dag, "train").pod["tolerations"] == [{"key": "gpu", "operator": "Exists"}]


def test_a_scripts_code_and_requirements_come_before_its_accelerators(planned):
    dag = build(lambda p: tuned(p, SCRIPT, training={"beta": 0.1, "stop_at_step": 5}), secret="keys")
    jobs = {name: planned(dag, name) for name in dag.task_ids}

    assert {"fetch_code", "install_requirements"} <= dag.get_task("train").upstream_task_ids
    assert [name for name, job in jobs.items() if job.limits] == ["train"]
    assert "GIT_TOKEN" in jobs["fetch_code"].env.keys() - jobs["train"].env.keys()
    assert (jobs["train"].settings["options"], jobs["train"].settings["stop_at_step"]) == ({"beta": 0.1}, 5)
    assert jobs["export"].settings["packages"] == "install_requirements"


def test_a_script_is_swept_over_options_of_its_own():
    with DAG("dag") as dag:
        sweep(
            space={"beta": [0.1]}, finetune={"engine": SCRIPT, "model": MODEL, "dataset": DATA, "pvc": "work"}
        )
    planned = {"format": 1, "sweep": "a", "number": 0, "values": {"beta": 0.1}, "stop_at_step": 3}
    request = dag.get_task("sweep.trials_1").unmap({"planned": planned}).check(lambda value: value)

    assert [each.task_id for each in dag.roots + dag.leaves] == ["sweep.plan_1", "sweep.evaluate"]
    assert (request.settings["options"], request.settings["stop_at_step"]) == ({"beta": 0.1}, 3)


SCORES = {
    "base": {"validation_loss": 2, "scores": {"gsm8k": 0.5, "errors": 3}},
    "tuned": {"validation_loss": 1, "scores": {"gsm8k": 0.5, "errors": 2}},
    "lower_is_better": ["errors"],
}


def gate(scores=SCORES, **conditions):
    dag = build(lambda p: p.gate(p.evaluate(MODEL, DATA, baseline=MODEL, command=["score"]), **conditions))
    rendered(dag, "gate", evaluate=scores).execute({})


def test_a_gate_passes_a_model_that_meets_every_condition():
    gate(above={"gsm8k": "{{ 0.4 }}"}, below={"errors": 2.5}, better=["validation_loss", "errors"])
    gate(check=lambda scores, baseline: scores["gsm8k"] == baseline["gsm8k"])
    gate(SCORES | {"base": None}, better=["gsm8k"], check=lambda _, baseline: baseline == {})


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"better": ["gsm8k"]}, r"gsm8k, 0\.5000, is not above the baseline's, 0\.5000"),
        (
            {"above": {"gsm8k": 0.6}, "below": {"errors": 0}},
            r"not above the threshold, 0\.6000, and its errors",
        ),
        ({"check": lambda *_: None}, "does not accept"),
        ({"better": ["mmlu"]}, "has no score"),
    ],
)
def test_a_gate_holds_back_any_other(conditions, message):
    with pytest.raises(AirflowFailException, match=message):
        gate(**conditions)


def test_a_first_model_must_still_meet_the_thresholds():
    with pytest.raises(AirflowFailException, match="not above the threshold"):
        gate(SCORES | {"base": None}, better=["gsm8k"], above={"gsm8k": 0.6})


def test_a_published_model_is_announced_with_its_scores():
    def compose(p):
        model = p.fetch_model(MODEL)
        p.announce(p.publish(model, "s3://models"), Asset("model"), scores=p.evaluate(model, DATA))

    events, results = OutletEventAccessors(), SCORES | {"base": None, "destination": "s3://models"}
    rendered(build(compose), "announce", evaluate=results).execute({"outlet_events": events})
    assert events[Asset("model")].extra["location"] == "s3://models"
    assert events[Asset("model")].extra["metrics"] == {"validation_loss": 1, "gsm8k": 0.5, "errors": 2}
