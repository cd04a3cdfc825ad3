"""Every example in the manual is run or parsed, and every link leads somewhere."""

import configparser
import inspect
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer.main
import yaml
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk import DAG

from airflow_trainer_provider import operators, pipelines, sensors
from airflow_trainer_provider._airflow.session import Session
from airflow_trainer_provider._cli.main import app
from airflow_trainer_provider._provider_info import SETTINGS
from airflow_trainer_provider.exceptions import JobFailedError

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A fragment may leave out its imports.
PUBLIC = {
    name: getattr(module, name) for module in (operators, pipelines, sensors) for name in module.__all__
}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
EXCERPT = re.compile(r"# From (\S+)\n(.*)", re.DOTALL)


def examples(*languages):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, (language, code) in enumerate(FENCE.findall(page.read_text()))
        if language in languages
    ]


def test_every_example_says_what_it_is():
    assert {language for page in PAGES for language, _ in FENCE.findall(page.read_text())} <= {
        *("python", "sh", "yaml", "json", "ini", "text")
    }


def run(code, folder):
    """The tasks that an example makes."""
    (file := folder / "example.py").write_text(code)  # A decorated function is read from its file.
    dags, enter = [], DAG.__enter__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DAG, "__enter__", lambda dag: dags.append(dag) or enter(dag))
        with DAG("around_a_fragment"):
            exec(compile(code, file, "exec"), {"__name__": "example", **PUBLIC})
    return [task for dag in dags for task in dag.tasks]


def first_example(page, folder):
    blocks = FENCE.findall((ROOT / "docs" / page).read_text())
    return run(next(code for language, code in blocks if language == "python"), folder)


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_make_tasks_whose_jobs_are_valid(code, tmp_path, monkeypatch):
    if excerpt := EXCERPT.match(code):
        assert excerpt[2] in (ROOT / excerpt[1]).read_text()
        return
    monkeypatch.setenv("AIRFLOW__TRAINER__BACKEND", "local")
    monkeypatch.setenv("AIRFLOW__TRAINER__LOCAL_HOME", str(tmp_path / "local"))
    for task in run(code, tmp_path):
        # The others need a file, a runtime or an earlier task's output.
        if type(task) is operators.TrainJobOperator and task.image and not task.runtime:
            task.render_template_fields({"ds": "2026-01-01"})
            with Session(task._backend()) as session:
                assert session.run(task._plan(session.api, "ml")).job["kind"] == "TrainJob"


@pytest.mark.parametrize(
    ("error", "team"),
    [
        (JobFailedError("It failed.\nIts log", cause="Hardware"), "#cluster"),
        (JobFailedError("It failed.\nIts log", reason="NodeLost"), "#cluster"),
        (JobFailedError("It failed.\nIts log", cause="Program"), "#training"),
        (ValueError("It failed."), "#training"),
    ],
)
def test_the_alert_reaches_the_right_team(error, team, tmp_path, capsys):
    [task] = first_example("alerts.md", tmp_path)
    [alert] = task.on_failure_callback
    alert({"exception": error, "ti": task})
    assert capsys.readouterr().out == f"{team} train It failed.\n"


def test_the_nightly_model_is_published_only_through_its_gate(tmp_path):
    tasks = first_example("nightly.md", tmp_path)
    gate = next(task for task in tasks if task.task_id == "gate")
    assert "publish" in gate.downstream_task_ids
    baselines = {}, {"validation_loss": 1.1}, {"validation_loss": 1.0}, {"validation_loss": 0.9}
    assert [gate.judge({"validation_loss": 1.0}, each) for each in baselines] == [True, True, True, False]


def test_every_argument_of_the_pod_operator_is_accounted_for():
    guide = (
        (ROOT / "docs" / "moving-from-pod-operator.md").read_text().partition("## Argument by argument")[2]
    )
    arguments = set(inspect.signature(KubernetesPodOperator.__init__).parameters) - {"self", "kwargs"}
    assert "cmds" in arguments
    assert [name for name in arguments if f"`{name}`" not in guide] == []


@pytest.mark.parametrize("code", examples("yaml"))
def test_yaml_examples_parse(code):
    assert all(yaml.safe_load_all(re.sub(r"\{\{.*?\}\}", "value", code)))


@pytest.mark.parametrize("code", examples("json"))
def test_json_examples_parse(code):
    assert json.loads(code)


@pytest.mark.parametrize("code", examples("ini"))
def test_configuration_examples_name_real_settings(code):
    (parser := configparser.RawConfigParser()).read_string(code)
    assert set(parser["trainer"]) <= set(SETTINGS)


@pytest.mark.parametrize("code", examples("sh"))
def test_shell_examples_name_real_commands_and_options(code):
    subprocess.run(["bash", "-n"], input=code, text=True, check=True)
    for target in re.findall(r"^make ([\w-]+)", code, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    for line in re.findall(
        r"(?:^|\(|bin/)airflow-trainer ([^)|\n]*)", code.replace("\\\n", ""), re.MULTILINE
    ):
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        options = {
            option for parameter in command.params for option in parameter.opts + parameter.secondary_opts
        }
        assert {word.partition("=")[0] for word in words if re.match(r"--?\w", word)} <= options


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
