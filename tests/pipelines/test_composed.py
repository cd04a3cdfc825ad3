"""The public steps and a user's own code, under a real scheduler, on the sandbox, with a real git server."""

import json
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from airflow_trainer_provider._sandbox import objects
from tests.kubelet.models import smollm
from tests.pipelines.conftest import DAGS
from tests.pipelines.pages import curve, facts, logged_in, rows, run_page
from tests.pipelines.test_end_to_end import ANSWERS, succeeds
from tests.support.airflow import Airflow
from tests.support.preemption import find_worker, held_until_sigterm, urgent_job
from tests.support.sandbox import Namespace, wait_until
from tests.support.steps import read_files
from tests.support.training import losses, tensors, write_dataset

pytestmark = [pytest.mark.cluster, pytest.mark.training, pytest.mark.timeout(3000)]

OWN_DAGS = Path(__file__).with_name("dags")
ASK_WITH_PEFT = """
import sys, peft, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[2])
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
chat = [{"role": "user", "content": sys.argv[3]}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
tokens = peft.PeftModel.from_pretrained(base, sys.argv[2]).generate(**prompt, max_new_tokens=9, do_sample=False)
print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
"""


@pytest.fixture(scope="module")
def team(sandbox, git_server, tiny_llama, llama_cpp, tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    shutil.copytree(OWN_DAGS, home / "dags")
    for name in ("own_code.py", "maintenance.py"):
        shutil.copy(DAGS / name, home / "dags")
    (tools := home / "llama.cpp").mkdir()
    for each in (*llama_cpp.home.iterdir(), llama_cpp.programs / "llama-quantize"):
        (tools / each.name).symlink_to(each)
    with closing(Namespace(sandbox)) as namespace:
        volume = namespace.pvc()
        shutil.copytree(tiny_llama, volume / "tiny")
        write_dataset(volume / "answers", [[("user", q), ("assistant", a)] for q, a in ANSWERS.items()])
        (volume / "answers/validation.jsonl").unlink()
        namespace.apply(objects.make("v1", "Secret", "git") | {"stringData": git_server.secret})
        extra = {"kube_config_path": str(namespace.kubeconfig(home / "kubeconfig"))}
        settings = {
            "AIRFLOW_CONN_KUBERNETES_DEFAULT": json.dumps({"conn_type": "kubernetes", "extra": extra}),
            "AIRFLOW__TRAINER__NAMESPACE": namespace.name,
            "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "False",
            "LLAMA_CPP_HOME": str(tools),
        }
        with closing(Airflow(home / "home", home / "dags", settings)) as airflow:
            airflow.start()
            yield SimpleNamespace(airflow=airflow, namespace=namespace, volume=volume)


@pytest.fixture(scope="module")
def browser(team):
    with logged_in(team.airflow) as browser:
        yield browser


def outputs(run, task):
    return run.result(task)["outputs"]


def record(folder):
    return json.loads((folder / "airflow-trainer.json").read_text())


def test_convert_then_export_run_as_a_dag_of_their_own(team):
    succeeds(run := team.airflow.trigger("round_trip"))
    assert tensors(team.volume / outputs(run, "export")["path"]) == tensors(team.volume / "tiny")


@pytest.mark.soak
def test_two_fine_tunes_chain(team, browser):
    succeeds(run := team.airflow.trigger("chain"))
    first, second = (outputs(run, f"{group}.evaluate") for group in ("first", "second"))
    origin = record(team.volume / outputs(run, "second.export")["path"])["inputs"]["origin"]

    assert second["base"] == first["tuned"]
    assert second["tuned"]["train_loss"] < first["tuned"]["train_loss"] < first["base"]["train_loss"]
    assert origin["model"] == f"pvc://{outputs(run, 'first.export')['path']}"
    assert origin["run"] == {"dag_id": "chain", "run_id": run.id}

    page = run_page(browser, run)
    model, scores = page.locator(".model").first, page.locator(".scores").first
    heading, losses = rows(scores)
    assert facts(model)["Location"][0] == f"pvc://{outputs(run, 'second.export')['path']}"
    assert heading[1:] == ["Base model", "Baseline", "Tuned model", "Against the baseline"]
    assert [float(cell) for cell in losses[1:4]] == pytest.approx(
        [each["train_loss"] for each in (first["tuned"], first["base"], second["tuned"])], rel=0.01
    )
    assert scores.locator(".answers h3").all_inner_texts() == heading[1:4]
    expect(page.locator(".stack summary")).to_have_text(["1 more model", "1 more evaluation"])


def test_a_plain_operators_run_shows_its_outputs_and_the_cost_of_all_its_tries(team, browser):
    succeeds(run := team.airflow.trigger("retried"))
    page = run_page(browser, run)
    used, lost = (3600 * float(hours) for hours in page.locator(".cost b").all_inner_texts())

    assert facts(page.locator(".outputs")) == {"reward": ["0.5"]}
    assert lost > 0
    assert used == pytest.approx(lost + run.result()["accelerator_seconds"], rel=0.02)


def test_a_run_with_no_job_leads_with_a_refused_manifest_and_a_task_that_is_not_ours(team, browser):
    run = team.airflow.trigger("mistakes")
    assert run.ends() == "failed"
    page = run_page(browser, run)
    ours, other = (
        page.locator(".failures > div", has=page.get_by_role("heading", name=name))
        for name in ("train", "gather")
    )

    cause = ours.locator(".notice b").inner_text()
    assert "manifest" in cause
    assert cause in run.log()
    assert page.locator("img").count() == 0
    assert "only in its log" in other.locator(".notice").inner_text()
    assert (
        other.get_by_role("link", name="Open the log")
        .get_attribute("href")
        .endswith(f"{run.id}/tasks/gather")
    )


@pytest.mark.soak
def test_peft_loads_the_adapter_and_llama_cpp_answers_from_the_gguf(team, llamafactory_python, llama_cpp):
    shutil.copytree(smollm(), team.volume / "smollm")
    succeeds(run := team.airflow.trigger("outputs"))
    adapter, gguf = team.volume / "adapter", team.volume / outputs(run, "gguf")["path"] / "model.gguf"

    def said(*command):
        return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)

    asking = ["--jinja", "--single-turn", "--temp", "0", "-n", "9", "--no-display-prompt", "-p", "Wind?"]
    assert said(
        llamafactory_python, "-c", ASK_WITH_PEFT, team.volume / "smollm", adapter, "Wind?"
    ).split() == ["North"]
    assert said(llama_cpp.programs / "llama-completion", "-m", gguf, *asking).split()[0] == "North"
    assert (
        json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == "pvc://smollm"
    )
    assert gguf.stat().st_size < 0.6 * (team.volume / "smollm/model.safetensors").stat().st_size


@pytest.mark.soak
def test_a_script_from_git_trains_on_two_nodes_through_a_preemption_and_only_a_better_model_is_published(
    team, git_server, browser
):
    steps, namespace, published = 40, team.namespace, team.volume / "shouter"
    commit = git_server.commit(url := git_server.create_repository(), read_files(DAGS / "grpo"))
    queue = namespace.queue("queue", {"cpu": 2, "memory": "64Gi"}, preemption=True)
    conf = {"code": f"git+{url}@main", "secret": "git", "model": "pvc://tiny", "cpus": 1, "queue": queue}

    succeeds(first := team.airflow.trigger("own_code", **conf, steps=1))
    assert "There is no baseline yet" in first.log("gate")

    better = team.airflow.trigger("own_code", **conf, steps=steps, num_nodes=2)
    wait_until(
        lambda: "Training from step 0" in better.log() or better.task()["state"] == "failed", "a start", 900
    )
    worker = find_worker(namespace, rank=1, claim=objects.WORKSPACE_CLAIM)
    wait_until(lambda: losses(better.log()), "the first step", 600)
    with held_until_sigterm(worker):
        namespace.apply(urgent_job(namespace.priority_class(100)))
    succeeds(better)
    scores = {name: outputs(better, "evaluate")[name]["scores"]["reward"] for name in ("base", "tuned")}

    assert (better.result()["evictions"], outputs(better, "train")["world_size"]) == (1, 2)
    assert better.log().count("Training from step 0") == 1
    assert list(losses(better.log())) == list(range(1, steps + 1))
    assert scores["tuned"] > scores["base"] == outputs(first, "evaluate")["tuned"]["scores"]["reward"]
    assert outputs(better, "install_requirements")["cached"]
    assert record(published)["inputs"]["origin"]["revisions"]["code"] == commit

    worse = team.airflow.trigger("own_code", **conf, steps=1)
    assert worse.ends(2400) == "failed"
    assert "is not above the baseline's" in worse.log("gate")
    assert worse.result() == worse.result("train_lookup")  # It was cached, and had no job.
    assert read_files(published) == read_files(team.volume / outputs(better, "export")["path"])

    trained = curve(run_page(browser, first, task_id="train"))
    assert curve(run_page(browser, worse, task_id="train")).count(",") == trained.count(",")
    page = run_page(browser, worse)
    expect(page.locator("main > :first-child .notice.error")).to_contain_text("is not above the baseline's")
    expect(page.locator(".model .pill")).to_have_text(["Reused", "Not published"])
    expect(page.locator(".scores tr", has_text="reward")).to_contain_text("worse")
    expect(page.locator(".scores footer")).to_have_text("Baseline pvc://shouter")


def test_steps_take_a_dags_arguments_and_those_of_an_expanded_group(team, browser):
    for cached in (False, True):
        succeeds(run := team.airflow.trigger("expanded"))
        made = [run.result("each.train", map_index=index)["outputs"] for index in (0, 1)]
        assert [(each["beta"], each["cached"]) for each in made] == [(1, cached), (2, cached)]
    # Its dataset's task is named like a training's lookup, which the page leaves out.
    expect(run_page(browser, run).locator(".data")).to_contain_text("reused")


def test_a_folder_and_its_requirements_reach_every_node(team):
    succeeds(run := team.airflow.trigger("with_code"))
    assert outputs(run, "train") == {"cowsay": "6.1"}
    assert (team.volume / f"{run.id}.versions").read_text().split() == ["first"] * 2


def test_a_branch_is_one_commit_for_every_node_and_try(team, git_server):
    git_server.commit(url := git_server.create_repository(), read_files(OWN_DAGS / "job"))
    (hold := team.volume / "hold").touch()
    secret_env = {name: f"git/{name}" for name in git_server.secret}
    run = team.airflow.trigger("with_code", code=f"git+{url}@main", secret_env=secret_env)
    versions = team.volume / f"{run.id}.versions"
    wait_until(lambda: versions.exists() and len(versions.read_text().split()) == 2, "both nodes", 600)
    git_server.commit(url, {"version.txt": b"second\n"})
    hold.unlink()
    succeeds(run)

    assert (run.task()["try_number"], run.result()["evictions"]) == (2, 0)
    assert versions.read_text().split() == ["first"] * 4
    assert git_server.password not in run.log()


def test_the_maintenance_dag_prunes_a_pvc(team):
    (old := team.volume / "airflow-trainer/v1/tokens/old").mkdir(parents=True)
    (old / "rows").write_bytes(bytes(1000))
    subprocess.run(["touch", "-d", "400 days ago", old.with_name(".old.lock")], check=True)
    team.airflow.request("PATCH", "/dags/trainer_maintenance", {"is_paused": False})
    succeeds(
        run := team.airflow.trigger("trainer_maintenance", pvc=objects.WORKSPACE_CLAIM, kinds=["tokens"])
    )

    assert outputs(run, "prune")["sizes"]["tokens"]["unused_bytes"] == 1000
    assert not old.exists()
