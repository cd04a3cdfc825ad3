import json
import re
import shutil
import stat
import subprocess

import pytest

from tests.support.steps import run_step, zip_with_probe
from tests.support.training import CONVERSATIONS, losses, tensors, write_dataset

pytestmark = pytest.mark.training

# Knows the tiny model's template and that its tokens are bytes, so it shares nothing with the steps.
LOSS_ON_ANSWERS = """
import json, sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
picked, everything = [], []
for turns in json.loads(sys.argv[2]):
    tokens, counts = [], []
    for role, text in turns:
        for piece, counted in ((f"<|start|>{role}\\n", False), (f"{text}<|end|>", role == "assistant"), ("\\n", False)):
            tokens += (ids := tokenizer.encode(piece))
            counts += [counted] * len(ids)
    tokens = torch.tensor(tokens)
    each = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
    picked += each[torch.tensor(counts[1:])].tolist()
    everything += each.tolist()
print(sum(picked) / len(picked), sum(everything) / len(everything))
"""


@pytest.fixture(scope="module")
def round_trip(megatron):
    exported = megatron.run("megatron-export", model="model", checkpoint=megatron.inputs["converted"])
    return megatron.root / exported.outputs["path"]


@pytest.mark.soak
def test_convert_then_export_gives_every_tensor_back_bit_for_bit(megatron, round_trip):
    original = tensors(megatron.root / "model")
    assert len(original) == 21
    assert tensors(round_trip) == original


def test_an_export_has_its_chat_template_and_any_user_can_read_it(megatron, round_trip):
    for name in ("chat_template.jinja", "tokenizer.json", "config.json"):
        assert (round_trip / name).read_bytes() == (megatron.root / "model" / name).read_bytes()
    assert all(path.stat().st_mode & stat.S_IROTH for path in (round_trip, *round_trip.iterdir()))


def test_training_and_evaluation_apply_the_chat_template_and_count_only_answers(megatron, megatron_python):
    command = [megatron_python, "-c", LOSS_ON_ANSWERS, megatron.root / "model", json.dumps(CONVERSATIONS)]
    on_answers, on_everything = map(float, subprocess.check_output(command).split())
    evaluated = megatron.run("evaluate", base="model", tuned="model", dataset="data").outputs

    assert on_answers != pytest.approx(on_everything, abs=0.01)
    assert losses(megatron.unbroken.log)[1] == pytest.approx(on_answers, abs=1e-4)
    assert evaluated["base"]["train_loss"] == pytest.approx(on_answers, abs=1e-4)
    assert evaluated["base"]["validation_loss"] is None


def test_a_part_of_the_schedule_can_be_continued_past_a_half_written_checkpoint(
    megatron, megatron_python, tmp_path
):
    shutil.copytree(megatron.root, tmp_path, dirs_exist_ok=True)
    settings = {**megatron.inputs, **megatron.options, "micro_batch_size": 2, "checkpoint_every": 2}

    def train(**more):
        # Force, twice in one run, as when a forced job comes back from a preemption.
        forced = {**settings, **more, "force": True}
        run = {"AIRFLOW_TRAINER_RUN": "one"}
        return run_step("megatron-train", tmp_path, forced, python=megatron_python, env=run)

    part = train(stop_at_step=3)
    checkpoint = tmp_path / part.outputs["path"]
    half_written = shutil.copytree(checkpoint, checkpoint.with_name("iter_0000005"))
    next(half_written.glob("*.distcp")).write_bytes(b"cut short")
    rest = train(checkpoint_every="0.001s")  # So every step, once there is one to measure from.

    assert (part.outputs["resumed_from"], part.outputs["step"], rest.outputs["resumed_from"]) == (0, 3, 3)
    assert losses(part.log) | losses(rest.log) == pytest.approx(losses(megatron.unbroken.log), abs=1e-5)
    assert re.findall(r"Saved the checkpoint of step (\d)", part.log + rest.log) == list("235678")
    assert sorted(path.name for path in checkpoint.parent.glob("iter_*")) == ["iter_0000003", "iter_0000008"]


def test_a_finished_training_is_not_repeated(megatron):
    again = megatron.run("megatron-train", **megatron.inputs, **megatron.options)
    assert again.outputs == megatron.unbroken.outputs | {"cached": True, "resumed_from": 8}
    assert not losses(again.log)


def test_a_diverged_training_fails_and_saves_nothing(megatron):
    before = set(megatron.root.glob("**/iter_*"))
    diverged = megatron.run("megatron-train", **megatron.inputs, **megatron.options | {"learning_rate": 1e30})
    assert diverged.error.startswith("Training diverged at step")
    assert diverged.result["bad_input"]
    assert set(megatron.root.glob("**/iter_*")) == before


def test_nodes_that_were_not_told_of_each_other_do_not_train_alone(megatron):
    alone = megatron.run("megatron-train", **megatron.inputs, **megatron.options, num_nodes=2)
    assert "world size is 1, not 2" in alone.error


def test_rows_that_are_too_long_are_reported_before_training(megatron):
    long = [[("user", "Q"), ("assistant", "a" * 99)], [("user", "q" * 99), ("assistant", "A")]]
    write_dataset(megatron.root / "long", [CONVERSATIONS[0], *long])
    done = megatron.run(
        "megatron-preprocess", model="model", dataset="long", max_length=64, global_batch_size=1
    )

    assert "2 of 3 rows are longer than max_length" in done.log
    report = (megatron.root / done.outputs["path"] / "long_rows.jsonl").read_text().splitlines()
    assert [(row["line"], row["kept"]) for row in map(json.loads, report)] == [(2, True), (3, False)]
    too_few = megatron.run(
        "megatron-preprocess", model="model", dataset="long", max_length=64, global_batch_size=3
    )
    assert "Lower global_batch_size to 2" in too_few.error


MAKE_LARGER = """
import sys, torch, transformers
sizes = dict(hidden_size=1024, intermediate_size=3584, num_hidden_layers=24, head_dim=256)
config = transformers.AutoConfig.from_pretrained(sys.argv[1], **sizes)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.save_pretrained(sys.argv[1], max_shard_size="25MB")  # About as many files as a 70B model has.
"""
PEAK_OF_AN_EXPORT = """
import re
from pathlib import Path
from .engines.megatron import bridge, convert

def memory(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

bridge.open_model(workspace.path("model"), "cpu")
before = memory("VmRSS")
made = convert.Export(model="model", checkpoint=os.environ["CHECKPOINT"]).run(workspace)
return {"over_the_weights": (memory("VmHWM") - before) / (2 * made["parameters"]), **made}
"""


@pytest.mark.soak
def test_an_export_holds_the_weights_once(megatron_python, tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    subprocess.run([megatron_python, "-c", MAKE_LARGER, model], check=True)
    converted = run_step("megatron-convert", tmp_path, {"model": "model"}, python=megatron_python).outputs
    # A large model's tensors are all above the threshold, and go back to the system when they are freed.
    env = {"CHECKPOINT": converted["path"], "MALLOC_MMAP_THRESHOLD_": "65536"}
    probe = zip_with_probe(PEAK_OF_AN_EXPORT)
    exported = run_step("probe", tmp_path, python=megatron_python, env=env, archive=probe).outputs

    assert tensors(tmp_path / exported["path"]) == tensors(model)
    assert exported["over_the_weights"] < 1.15
