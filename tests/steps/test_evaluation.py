"""Benchmarks, commands and baselines."""

import json
import sys

import pytest

from airflow_trainer_provider._steps.evaluate.benchmarks import HARNESS
from airflow_trainer_provider._steps.workspace import Workspace
from tests.support.steps import model_files, run_step, write_files
from tests.support.training import CONVERSATIONS

# The harness would count a newline at the prompt's end as part of the answer, so the prompt has its first letter.
TASK = b"""
task: keeper
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: loglikelihood
doc_to_text: "<|start|>user\\n{{ question }}<|end|>\\n<|start|>assistant\\n{{ answer[0] }}"
doc_to_target: "{{ answer[1:] }}"
target_delimiter: ""
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
"""
WEIGH = """
import json, os, pathlib
size = pathlib.Path(os.environ["AIRFLOW_TRAINER_MODEL"], "model.safetensors").stat().st_size
print("weighing")
pathlib.Path(os.environ["AIRFLOW_TRAINER_RESULT"]).write_text(json.dumps({scores}))
"""


def weigh(root, scores='{"bytes": size}', **settings):
    for name, size in {"small": 10, "large": 110}.items():
        write_files(root / name, model_files(size=size))
    return run_step(
        "evaluate", root, {"command": [sys.executable, "-c", WEIGH.format(scores=scores)], **settings}
    )


def test_a_command_scores_each_model_once_whichever_part_it_plays(tmp_path):
    first = weigh(tmp_path, tuned="small", lower_is_better=["bytes"])
    second = weigh(tmp_path, tuned="large", base="small")

    assert (first.outputs["base"], first.outputs["lower_is_better"]) == (None, ["bytes"])
    assert second.outputs["base"] == first.outputs["tuned"]
    assert second.outputs["tuned"]["scores"]["bytes"] > second.outputs["base"]["scores"]["bytes"]
    assert second.log.count("weighing") == 1
    assert [each.outputs["cached"] for each in (second, weigh(tmp_path, tuned="large"))] == [False, True]


def test_another_grader_scores_both_models_again(tmp_path):
    packages = Workspace(tmp_path).produce("packages", {"packages": None}, lambda d: (d / "a.py").touch())
    changes = [{}, {}, {"image": "newer"}, {"env_digest": "f00d"}, {"packages": packages.path}]
    logs = [weigh(tmp_path, tuned="large", base="small", **change).log for change in changes]
    assert [log.count("weighing") for log in logs] == [2, 0, 2, 2, 2]


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ('{"a": float("nan")}', "finite numbers only"),
        ("{}", "left no scores"),
        ('{"validation_loss": 0}', "another score's name"),
        ("{str(n): n for n in range(13)}", "at most 12 scores"),
    ],
)
def test_scores_that_a_gate_could_not_trust_are_refused(tmp_path, scores, message):
    assert message in weigh(tmp_path, scores, tuned="small").error


@pytest.mark.cluster
def test_a_baseline_is_missing_only_where_we_could_look(git_server, s3_server, tmp_path):
    def fetch(source, **env):
        settings = {"source": source, "missing_ok": True}
        return run_step("fetch-model", tmp_path, settings, env=git_server.env | s3_server.env | env)

    git_server.commit(url := git_server.create_repository(), {"README.md": b"Models"})
    places = ["pvc://production", f"git+{url}@production", f"s3://{s3_server.create_bucket()}/production"]
    assert [fetch(place).outputs["path"] for place in places] == [None] * 3
    assert "denied" in fetch(places[1], GIT_TOKEN="wrong").error
    assert "denied" in fetch(places[2], AWS_SECRET_ACCESS_KEY="wrong").error
    assert "does not exist" in fetch("s3://no-such-bucket/production").error
    assert "does not exist" in fetch(f"git+{url.replace('.git', 'x.git')}@production").error


@pytest.mark.training
@pytest.mark.soak
def test_the_real_harness_scores_a_task_of_ones_own(llamafactory):
    questions = [
        {"question": turns[0][1], "answer": turns[1][1]} for turns in CONVERSATIONS if len(turns) == 2
    ]
    rows = "".join(json.dumps(row) + "\n" for row in questions).encode()
    write_files(llamafactory.root / "tasks", {"keeper.yaml": TASK, "questions.jsonl": rows})
    trained = llamafactory.run(
        "llamafactory-train", **llamafactory.settings | {"max_steps": 60, "method": "full"}
    )
    tuned = llamafactory.run("llamafactory-export", model="model", checkpoint=trained.outputs["path"])
    packages = llamafactory.run("install-requirements", requirements=[HARNESS]).outputs["path"]
    settings = {"base": "model", "tuned": tuned.outputs["path"], "code": "tasks", "packages": packages}
    measured = llamafactory.run("evaluate", **settings, benchmarks=["keeper", "keeper:perplexity"]).outputs
    base, tuned = (measured[name]["scores"] for name in ("base", "tuned"))

    assert (base["keeper"], tuned["keeper"]) == (0, 1)
    assert tuned["keeper:perplexity"] < base["keeper:perplexity"]
    assert measured["lower_is_better"] == ["keeper:perplexity"]
    assert not (llamafactory.root / packages / "torch").exists()
    assert len(list(llamafactory.root.glob("airflow-trainer/v1/evaluations/*/results*.json"))) == 2
    mistyped = llamafactory.run("evaluate", **settings, benchmarks=["keeper:ac"])
    assert mistyped.error.endswith("choose from: acc,none; perplexity,none")
    unknown = llamafactory.run("evaluate", **settings, benchmarks=["keper"])
    assert (unknown.error.partition(".")[0], unknown.result["bad_input"]) == (
        "The harness has no task keper",
        True,
    )
