"""Where a model is measured, and which models are refused. No accelerator is at hand: see what each test stands on."""

import json
import shutil
import sys
from unittest.mock import Mock

import pytest

from airflow_trainer_provider._steps.catalog import find_step, load_step
from airflow_trainer_provider._steps.evaluate import benchmarks, step
from airflow_trainer_provider._steps.loadable import weight_bytes
from airflow_trainer_provider._steps.trial import Trial
from airflow_trainer_provider._steps.workspace import Workspace
from tests.steps.test_evaluation import WEIGH
from tests.steps.test_fit import GIB, sparse
from tests.support.model_configs import MODELS
from tests.support.steps import model_files, run_step, write_files, zip_with_probe
from tests.support.storage import training
from tests.support.training import write_dataset

SITE = {"device": "cuda", "spare": 8}
WEIGHING = [sys.executable, "-c", WEIGH.format(scores='{"bytes": size}')]
TRAIN = {"model": "base", "tokens": "tokens", "converted": "converted"}
TRYING = """
import json, shutil, torch, transformers
from transformers.integrations.accelerate import _get_device_map
from .data.chat import load_encoder
from .evaluate import answers, devices, losses
from .evaluate.step import Evaluate
from .loadable import check_loadable, weight_bytes

root, found = workspace.root, {"dealt": {}, "refusals": {}}
whole, rows = root / "whole", losses.sample(root / "data/train.jsonl")
encoder = load_encoder(whole)

def refusal(action, *arguments):
    try:
        action(*arguments)
    except errors.BadInput as error:
        return str(error)[:120]

def scores(model):
    with torch.inference_mode():
        said = answers.answer(model, encoder, answers.question_like(rows[0]))
        return {**losses.measure_rows(rows, model, encoder, 128), "answer": said, "dtype": str(model.dtype)}

spread = devices.spread(whole, False, {"cpu": weight_bytes(whole) * 0.9})
found["places"] = sorted(set(spread.hf_device_map.values()))
found["spread"], found["unspread"] = scores(spread), scores(devices.spread(whole, False, devices.room_on([])))
found["float32"] = scores(devices.load_for_measuring(whole, False))

for folder in (root / "large").iterdir():
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(2 * model.num_parameters())
    for memory in (24, 40, 80):
        count = Evaluate(tuned="", spare=8, gpu_memory=memory << 30).wanted([folder])
        real = [int(0.985 * (memory << 30))] * count  # A card has a little less than its name says.
        places = _get_device_map(model, "auto", devices.room_on(real), None).values()
        found["dealt"][f"{folder.name} on {memory}"] = count, sorted(set(map(str, places)))

blind = {"tuned": "whole", "dataset": "data", "device": "cuda", "spare": 1, "held": 1}
found["blind"] = Evaluate(**blind).run(workspace)
found["blind_as_asked"] = refusal(Evaluate(**blind, accelerators=1).run, workspace)

changes = {
    "deeper": {"num_hidden_layers": 3},
    "wider": {"intermediate_size": 256},
    "t5": {"model_type": "t5"},
    "unknown": {"model_type": "unknown"},
    "own_code": {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}},
}
for name, change in changes.items():
    file = shutil.copytree(whole, root / name) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
for name in ("whole", *changes):
    found["refusals"][name] = refusal(check_loadable, root / name)
return found
"""


def moving(count):
    return {"next_job": {"accelerators": count, "settings": {"held": count}}}


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """On models whose weights are holes in a file, and are known by their size."""
    monkeypatch.setattr(Workspace, "fingerprint", lambda _, model: str(weight_bytes(model)))

    def run(gigabytes, base=0, **settings):
        for name, size in {"tuned": gigabytes, "base": base}.items():
            sparse(tmp_path / name / "model.safetensors", int(size * 1e9))
        models = {"tuned": "tuned", "base": "base", "command": WEIGHING}
        return load_step("evaluate", models | SITE | settings).run(Workspace(tmp_path))

    return run


@pytest.mark.parametrize(
    ("gigabytes", "settings", "count"),
    [
        (16, {}, 1),
        (1, {"base": 16}, 1),
        (141, {}, 2),
        (141, {"gpu_memory": 40 * GIB}, 4),
        (810, {}, 8),
        (1, {"accelerators": 3}, 3),
    ],
)
def test_a_large_model_asks_for_as_many_accelerators_as_it_needs(evaluate, gigabytes, settings, count):
    assert evaluate(gigabytes, **settings) == moving(count)


@pytest.mark.parametrize(("gigabytes", "settings"), [(2, {}), (16, {"accelerators": 0}), (16, {"spare": 0})])
def test_any_other_is_measured_where_it_is_and_under_the_key_that_it_had(
    evaluate, capsys, gigabytes, settings
):
    measured = evaluate(gigabytes, **settings)
    assert measured["tuned"]["scores"] == {"bytes": gigabytes * 10**9}
    assert evaluate(gigabytes, device="cpu", spare=0) == measured | {"cached": True}
    assert capsys.readouterr().out.count("weighing") == 2


@pytest.mark.parametrize("first", [{"held": 1}, {"spare": 0}])
def test_scores_that_are_there_need_no_accelerator(evaluate, first):
    measured = evaluate(16, base=15, **first)
    assert evaluate(16, base=15) == measured | {"cached": True}


def test_a_baseline_from_a_cpu_is_not_compared_with_a_model_from_accelerators(evaluate, capsys):
    evaluate(15, base=15, spare=0)
    assert evaluate(16, base=15) == moving(1)
    capsys.readouterr()
    evaluate(16, base=15, held=1)
    assert capsys.readouterr().out.count("weighing") == 2


def test_accelerators_that_turn_out_smaller_are_given_back_for_more(evaluate, monkeypatch):
    monkeypatch.setattr(step, "visible", lambda: ("cuda", [24 * GIB]))
    assert evaluate(61, held=1, benchmarks=["gsm8k"]) == moving(3)


def test_accelerators_that_pytorch_fails_on_are_given_back(evaluate, monkeypatch):
    monkeypatch.setattr(step, "visible", Mock(side_effect=RuntimeError("The NVIDIA driver is too old")))
    assert evaluate(16, held=1, benchmarks=["gsm8k"]) == moving(0)


@pytest.mark.parametrize(
    ("memories", "spreads"), [([80 * GIB], False), ([80 * GIB] * 2, True), ([16 * GIB], True)]
)
def test_the_harness_gets_the_accelerators_too(tmp_path, memories, spreads):
    sparse(tmp_path / "model.safetensors", 16 * 10**9)
    words = benchmarks.model_arguments(tmp_path, False, "cuda", memories)
    given = dict(zip(words[::2], words[1::2], strict=True))
    loading = json.loads(given["--model_args"])
    assert (given["--device"], loading["dtype"], loading.get("parallelize", False)) == (
        "cuda:0",
        "auto",
        spreads,
    )


@pytest.mark.parametrize(
    ("export", "gigabytes", "nodes", "processes", "scored_on"),
    [
        ("llamafactory-export", 1, 1, 1, 0),
        ("megatron-export", 1, 1, 8, 1),
        ("llamafactory-export", 141, 2, 8, 2),
        ("llamafactory-export", 16, 1, 1, "the same job"),
    ],
)
def test_a_trial_leaves_a_job_that_holds_more_than_its_scoring_needs(
    tmp_path, monkeypatch, export, gigabytes, nodes, processes, scored_on
):
    trained = run_step("probe", tmp_path, archive=zip_with_probe(training(tmp_path))).outputs
    monkeypatch.setattr(find_step("megatron-train"), "run", lambda *_: trained)
    monkeypatch.setattr(Trial, "_score", lambda *_: {"validation_loss": 2})
    sparse(tmp_path / "base/model.safetensors", gigabytes * 10**9)
    write_files(tmp_path / "data", {"train.jsonl": b"{}", "validation.jsonl": b"{}"})

    def run(look_only=False, **more):
        settings = {
            "train_step": "megatron-train",
            "export_step": export,
            "device": "cuda",
            "spare": processes,
        }
        settings["train_settings"] = TRAIN | {"num_nodes": nodes, "processes": processes}
        trial = Trial(**settings, base_model="base", scored_on="data", **more)
        return trial.run(Workspace(tmp_path, look_only=look_only))

    assert "next_job" in run(look_only=True)
    if scored_on == "the same job":
        scored = run()
    else:
        wish = run()["next_job"]
        assert wish["accelerators"] == scored_on
        scored = run(**wish["settings"])
    assert scored == trained | {"validation_loss": 2} == run(look_only=True)


@pytest.fixture(scope="module")
def found(llamafactory_python, tiny_llama, tmp_path_factory):
    """All in one process, as importing transformers takes most of the time."""
    root = tmp_path_factory.mktemp("models")
    shutil.copytree(tiny_llama, root / "whole")
    write_dataset(root / "data")
    for name in ("Llama-3.1-8B", "Llama-3.1-70B", "Qwen3-30B-A3B"):
        write_files(root / "large" / name, {"config.json": json.dumps(MODELS[name]).encode()})
    return run_step("probe", root, archive=zip_with_probe(TRYING), python=llamafactory_python).outputs


@pytest.mark.training
def test_a_spread_model_keeps_its_type_and_its_scores(found):
    """Spread over the RAM and the disk, by the same hooks of accelerate's as over accelerators."""
    assert found["places"] == ["cpu", "disk"]
    assert found["spread"] == found["unspread"]
    assert found["spread"]["dtype"] == "torch.bfloat16"
    assert found["spread"]["loss"] == pytest.approx(found["float32"]["loss"], rel=0.01)


@pytest.mark.training
def test_transformers_deals_a_large_model_to_just_the_accelerators_that_were_asked_for(found):
    """By its own planner, with models on the meta device."""
    assert len(found["dealt"]) == 9
    for name, (asked, places) in found["dealt"].items():
        assert places == list(map(str, range(asked))), name


@pytest.mark.training
def test_accelerators_that_pytorch_cannot_see_are_given_back(found):
    assert found["blind"] == moving(0)
    assert found["blind_as_asked"].startswith("PyTorch sees none")


@pytest.mark.training
def test_a_model_that_transformers_cannot_load_whole_is_refused(found):
    refusals = found["refusals"]
    assert refusals["whole"] is None
    assert "missing tensors, such as model.layers.2." in refusals["deeper"]
    assert "mismatched tensors" in refusals["wider"]
    for name in ("t5", "unknown", "own_code"):
        assert f"cannot load {name} as a language model" in refusals[name]


def test_on_npus_the_step_starts_over_with_canns_variables(tmp_path):
    write_files(tmp_path / "model", model_files())
    scores = '{"loads_torch_npu": int(os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"])}'
    settings = {"tuned": "model", "device": "npu", "command": [*WEIGHING[:2], WEIGH.format(scores=scores)]}
    for held in (0, 1):
        measured = run_step("evaluate", tmp_path, settings | {"held": held}).outputs
        assert measured["tuned"]["scores"] == {"loads_torch_npu": held}


def test_a_scripts_export_is_foreseen_in_the_lookups_image(tmp_path):
    write_files(tmp_path / "model", model_files())
    write_dataset(tmp_path / "data")
    settings = {"command": ["true"], "model": "model", "dataset": "data", "look_only": True}

    def look(exported):
        fit = {"model": "model", "jobs": [{"engine": "script", "training": {}}], "exported": exported}
        without_packages = [sys.executable, "-S"]
        env = {"AIRFLOW_TRAINER_FIT": json.dumps(fit)}
        return run_step("script-train", tmp_path, settings, env=env, python=without_packages)

    assert look(False).outputs["cached"] is False
    assert "needs the Python package transformers" in look(True).error
