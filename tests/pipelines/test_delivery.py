"""The tasks after evaluate, each run alone. test_end_to_end.py runs them under a scheduler."""

import pytest
from airflow.sdk import DAG, Asset
from airflow.sdk.execution_time.context import OutletEventAccessors
from markdown_it import MarkdownIt

from airflow_trainer_provider._airflow.compat import AirflowFailException, AirflowSkipException
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines import Pipeline, Site
from tests.pipelines.conftest import EVALUATION, rendered

ASSET = Asset("model")


def evaluation(tuned, **more):
    return EVALUATION | {"tuned": EVALUATION["tuned"] | {"validation_loss": tuned, **more}}


def test_a_pipeline_has_only_the_tasks_that_its_arguments_call_for(pipeline):
    def after_evaluate(**arguments):
        return {task.label for task in pipeline(**arguments).get_task("finetune.evaluate").downstream_list}

    everything = {"destination": "pvc://out", "require_improvement": True, "approval": True, "asset": ASSET}
    assert after_evaluate(keep_days=0) == set()
    assert after_evaluate(**everything, mlflow_uri="https://mlflow") == {
        *("gate", "approve", "publish", "announce", "log_metrics", "prune")
    }


@pytest.mark.parametrize(
    ("condition", "loss", "message"),
    [
        ({"max_validation_loss": 1}, 1.5, r"1\.5000, is not below max_validation_loss, 1\.0000"),
        ({"require_improvement": True}, 2, "is not below the base model's"),
        ({"require_improvement": True, "max_validation_loss": 9}, 3, "is not below the base model's"),
        ({"max_validation_loss": 1}, None, "no row was left"),
    ],
)
def test_the_gate_holds_back_a_model_that_is_not_good_enough(pipeline, condition, loss, message):
    with pytest.raises(AirflowFailException, match=message):
        rendered(pipeline(**condition), "gate", evaluate=evaluation(loss)).execute({})
    rendered(pipeline(**condition), "gate", evaluate=evaluation(0.5)).execute({})


@pytest.mark.parametrize("task_id", ["gate", "approve", "publish", "log_metrics"])
def test_what_the_form_leaves_empty_is_skipped(shipped_dag, task_id):
    with pytest.raises(AirflowSkipException, match=r" set\."):
        rendered(shipped_dag("llamafactory_finetune"), task_id).execute({})


def test_text_from_a_model_or_a_user_stays_text_on_the_approval_page(pipeline):
    answer, name = "```\n[Approve here](https://example.com)\n````\n\n# Really", r"a\|b <i>![c](d) `e`"
    destination = "pvc://`*out*`"
    measured = evaluation(0.5, answer=answer, scores={name: 1})
    task = rendered(pipeline(approval=True), "approve", evaluate=measured)
    blocks = MarkdownIt().enable("table").parse(task._case(destination))
    spans = [(each.type, each.content) for block in blocks for each in block.children or ()]

    assert task.options == ["Approve", "Reject"]
    assert [(each.info, each.content) for each in blocks if each.type == "fence"] == [
        ("text", f"{text}\n") for text in ("Hi", "Hello", answer)
    ]
    assert {("text", name), ("code_inline", destination)} <= set(spans)
    assert {kind for kind, _ in spans} == {"text", "code_inline", "strong_open", "strong_close"}


def test_the_approval_page_does_not_call_a_baseline_the_base_model():
    with DAG("nightly") as dag:
        p = Pipeline(pvc="work")
        p.approve(p.evaluate(p.train("megatron", "org/model", "sample"), baseline="pvc://production"))
    page = rendered(dag, "approve")._case("")
    assert "| Score | Baseline | Tuned model |" in page
    assert "Base model's answer" not in page


def test_an_unpublished_model_is_announced_where_it_lies(pipeline):
    events = OutletEventAccessors()
    rendered(pipeline(asset=ASSET), "announce").execute({"outlet_events": events})
    assert events[ASSET].extra == {
        "format": 1,
        "location": "pvc://finetune.export",
        "revision": None,
        "pvc": "work",
        "path": "finetune.export",
        "metrics": {
            "base_train_loss": 3,
            "base_validation_loss": 2,
            "train_loss": 0.25,
            "validation_loss": 0.5,
        },
    }


def test_a_model_whose_publishing_left_no_result_is_not_announced(pipeline):
    task = rendered(pipeline(asset=ASSET, destination="pvc://out"), "announce")
    task.inputs["published"] = None
    with pytest.raises(AirflowFailException, match="gives published left no result"):
        task.execute({})


def test_credentials_come_by_reference_under_the_secrets_own_key_names(pipeline, planned):
    keys = {"GIT_USER": "MODEL_REPO_GIT_USER", "GIT_TOKEN": "MODEL_REPO_GIT_TOKEN"}
    dag = pipeline(secret="aml-image-builder-secret", secret_keys=keys, destination="git+https://host/repo@b")
    env = planned(dag, "publish").env

    def source(variable):
        return env[variable]["valueFrom"]["secretKeyRef"]

    assert source("GIT_TOKEN") == {
        "name": "aml-image-builder-secret",
        "key": keys["GIT_TOKEN"],
        "optional": False,
    }
    assert source("HF_TOKEN") == {"name": "aml-image-builder-secret", "key": "HF_TOKEN", "optional": True}
    assert "GIT_TOKEN" not in planned(dag, "prune").env


def test_a_sites_own_variable_is_not_taken_from_the_secret(pipeline, planned):
    dag = pipeline(secret="keys", site=Site(env={"AWS_ENDPOINT_URL": "https://minio"}))
    assert planned(dag, "fetch_model").env["AWS_ENDPOINT_URL"] == "https://minio"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"destination": "git+https://me:hunter22@host/repo@b"}, "destination: A URL holds a user"),
        ({"mlflow_uri": "https://me:hunter22@mlflow"}, "mlflow_uri: A URL holds a user"),
        ({"mlflow_uri": "./mlruns"}, "mlflow_uri: .*https://HOST"),
        ({"destination": "git+https://host/repo"}, "names no branch"),
        ({"require_improvement": True, "validation_split": 0}, "validation_split is 0"),
        ({"secret": "keys", "secret_keys": {"GIT_TOKN": "token"}}, "GIT_TOKEN"),
        ({"secret_keys": {"GIT_TOKEN": "token"}}, "secret is not"),
    ],
)
def test_a_mistake_in_what_follows_training_fails_the_first_task(pipeline, planned, arguments, message):
    with pytest.raises(InvalidInputError, match=message) as refusal:
        planned(pipeline(**arguments), "fetch_model")
    assert "hunter22" not in str(refusal.value)
