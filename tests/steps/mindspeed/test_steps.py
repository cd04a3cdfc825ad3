"""What the steps ask of MindSpeed-LLM, and what they make of its answers. The framework itself does not run."""

import json
import os
import re
import shutil
import subprocess
import sys
from array import array
from dataclasses import asdict, replace
from itertools import accumulate, groupby
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest

from airflow_trainer_provider._steps.bundle import build_zip
from airflow_trainer_provider._steps.engines.mindspeed.checkout import link_checkpoint
from airflow_trainer_provider._steps.engines.mindspeed.order import write_order
from airflow_trainer_provider._steps.engines.mindspeed.preprocess import write_indexed
from airflow_trainer_provider._steps.engines.mindspeed.train import lay_desk
from airflow_trainer_provider._steps.engines.mindspeed.worker import Recipe, _schedule
from airflow_trainer_provider._steps.workspace import Workspace
from tests.steps.mindspeed.test_architecture import QWEN3
from tests.support.steps import model_files, run_step, write_files
from tests.support.training import losses

LENGTHS = [90, 10, 80, 20, 70, 30, 60, 40, 55, 45]
RECIPE = Recipe("tokens", 3, 100, 1e-5, 0.5, 0.0, 8, 7, "converted", 1, 1, [])
# What v26.1.0 caches for RECIPE and ten rows, and under which name.
ORDER_FILE = "train_train_indexmap_24ns_7s_shuffle_decoder_packed_idx.npy"
ORDER = [8, 5, 0, 2, 1, 9, 7, 3, 6, 4, 1, 3, 2, 5, 9, 0, 4, 6, 7, 8, 2, 4, 1, 9, 6, 8, 7, 0, 5, 3]

READ_INDEXED = """
import json, sys, unittest.mock
sys.modules["megatron.core.transformer.moe.ops.paged_stash"] = unittest.mock.Mock()  # It needs triton.
from megatron.core.datasets.indexed_dataset import IndexedDataset
datasets = [IndexedDataset(f"{sys.argv[1]}_packed_{field}_document") for field in sys.argv[2:]]
print(json.dumps([[dataset.get(row).tolist() for row in range(len(dataset))] for dataset in datasets]))
"""

# The names that MindSpeed-LLM's training module has, beside a second rank whose clock says to save step 3.
TRAINING = b"""
from types import SimpleNamespace as Names
theirs = iter([0, 0, 1, 0, 0, 0])
class Tensor(list):
    def item(self): return self[0]
def all_reduce(votes): votes[0] += next(theirs)
torch = Names(int=int, tensor=lambda values, **_: Tensor(values), distributed=Names(all_reduce=all_reduce))
def training_log(loss_dict, total_loss_dict, learning_rate, decoupled_learning_rate, iteration, loss_scale): pass
"""

SCRAMBLE = """
import pathlib, sys, torch
from safetensors.torch import save_file
from airflow_trainer_steps.engines.mindspeed.convert import check_likeness
weight = torch.randn(64, 64)
for name, tensor in {"base": weight, "tuned": weight + torch.randn(64, 64) / 9, "mixed": weight.roll(16, 0)}.items():
    pathlib.Path(name).mkdir()
    save_file({"k_proj.weight": tensor}, f"{name}/model.safetensors")
    check_likeness(pathlib.Path("base"), pathlib.Path(name))
    print(name)
"""


def write_rows(folder, lengths):
    """As `preprocess` leaves them. Returns its facts."""
    folder.mkdir(exist_ok=True)
    (folder / "tokens.int32").write_bytes(array("i", [1] * sum(lengths)))
    (folder / "answers.bool").write_bytes(b"\1" * sum(lengths))
    (folder / "offsets.int64").write_bytes(array("q", accumulate(lengths, initial=0)))
    write_indexed(folder, folder)
    return {"rows": len(lengths)}


@pytest.fixture
def mindspeed(tmp_path):
    root, home, arguments = tmp_path / "workspace", tmp_path / "checkout", tmp_path / "arguments"
    for folder in (root / "model", home):
        folder.mkdir(parents=True)
    (root / "model/config.json").write_text(json.dumps(QWEN3))
    for name in ("convert_ckpt_v2.py", "posttrain_gpt.py"):
        shutil.copyfile(Path(__file__).with_name("script.py"), home / name)
    write_files(home, {"mindspeed_llm/tasks/checkpoint/model_builder.py": b"class MegatronModel: pass"})
    env = {"MINDSPEED_LLM_HOME": str(home), "ARGUMENTS": str(arguments), "RANK": "0", "WORLD_SIZE": "1"}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def run(step, fault="", python=sys.executable, **settings):
        settings = {"model": "model", **settings}
        return run_step(f"mindspeed-{step}", root, settings, python=python, env=env | {"FAULT": fault})

    return SimpleNamespace(root=root, run=run, asked=lambda: " ".join(json.loads(arguments.read_text())))


@pytest.fixture
def train(mindspeed):
    """Runs the one rank of a training of 6 steps."""
    workspace, converted = Workspace(mindspeed.root), mindspeed.run("convert").outputs["path"]
    recipe = Recipe("tokens", 6, 100, 1e-5, 0.5, 0.0, 4, 1, converted, 1, 1, ["--clip-grad", "0.5"])
    write_rows(workspace.path("tokens"), LENGTHS)

    def run(fault="", last=6, world_size=1, every=2):
        settings = {"micro_batch_size": 1, "checkpoint_every": every, "world_size": world_size, "origin": {}}
        with run.checkpoints.claimed(idling=False):
            lay_desk(
                workspace, recipe, range(run.checkpoints.latest(last), last), copies=1, micro_batch_size=1
            )
            return mindspeed.run("worker", fault, recipe=asdict(recipe), last=last, **settings)

    run.checkpoints = recipe.checkpoints(workspace)
    return run


def test_the_converter_is_told_the_family_and_the_split_and_every_shard_is_checked(mindspeed):
    ended = mindspeed.run("convert", tensor_parallel=2)
    assert "--target-tensor-parallel-size 2 --target-pipeline-parallel-size 1" in mindspeed.asked()
    assert "--model-type-hf qwen3" in mindspeed.asked()
    assert "mp_rank_01/model_optim_rng.pt" in ended.error


def test_a_converter_that_exits_with_0_having_done_nothing_fails(mindspeed, train):
    assert train().code == 0
    checkpoint = str(train.checkpoints.path(6).relative_to(mindspeed.root))
    assert "did not write" in mindspeed.run("convert", "nothing", force=True).error
    assert "wrote no weights" in mindspeed.run("export", "nothing", checkpoint=checkpoint).error


def test_a_lookup_finds_a_conversion_and_never_makes_one(mindspeed):
    assert mindspeed.run("convert", look_only=True).outputs == {"cached": False}
    made = mindspeed.run("convert").outputs
    assert not made["cached"]
    assert mindspeed.run("convert", look_only=True).outputs == made | {"cached": True}
    assert mindspeed.run("convert", look_only=True, force=True).outputs == {"cached": False}
    assert mindspeed.run("convert").outputs["cached"]


def test_a_training_starts_afresh_once_and_then_resumes_on_the_same_schedule(mindspeed, train):
    part = train(last=3)
    asked_first = mindspeed.asked()
    rest = train()

    assert "--finetune --no-load-optim" in asked_first
    assert "--exit-interval 3" in asked_first
    assert not {"--finetune", "--no-load-optim", "--exit-interval"} & set(mindspeed.asked().split())
    for asked in (asked_first, mindspeed.asked()):
        assert "--train-iters 6" in asked
        assert "--lr-warmup-iters 3" in asked
        assert asked.endswith("--clip-grad 0.5")
    assert (list(losses(part.log)), list(losses(rest.log))) == ([1, 2, 3], [4, 5, 6])
    assert train.checkpoints.facts(6)["loss"] == pytest.approx(1 / 6)
    assert sorted(path.name for path in train.checkpoints.folder.iterdir()) == [
        "iter_0000004",
        "iter_0000006",
    ]


def test_by_the_clock_a_step_is_saved_if_any_rank_says_so(mindspeed, train):
    modules = {"megatron_adaptor.py": b"", "training/training.py": TRAINING}
    write_files(mindspeed.root.with_name("checkout") / "mindspeed_llm", modules)
    log = train(every="1h").log
    said = re.findall(r'"step": (\d)|"(saving)"|(Saved)', log)
    assert (
        " ".join(word for word, _ in groupby(map("".join, said))) == "0 1 2 3 saving Saved 4 5 6 saving Saved"
    )


def test_ranks_wait_out_a_slow_save_and_weigh_every_token_alike(mindspeed, train, monkeypatch):
    monkeypatch.setenv("HCCL_EXEC_TIMEOUT", "7200")
    said = train().log.split()
    assert {"HCCL_CONNECT_TIMEOUT=3600", "HCCL_EXEC_TIMEOUT=7200"} <= set(said)
    assert "--calculate-per-token-loss --distributed-timeout-minutes 60" in mindspeed.asked()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nothing", "stopped unasked before step 6"),
        ("crash", "posttrain_gpt.py exited with code 1"),
        ("nan", "Training diverged at step 1"),
        ("empty shard", "did not write"),
        ("sigterm elsewhere", "stopped by SIGTERM"),
    ],
)
def test_a_training_that_did_not_reach_its_end_fails(train, fault, message):
    assert message in train(fault).error
    assert train.checkpoints.facts(6) is None


def test_a_training_that_lost_its_place_or_its_peers_fails(train):
    assert train(last=3).code == 0
    assert "took step 1 after 3" in train("restart").error
    assert "world size is 1, not 2" in train(world_size=2).error


def test_the_converter_finds_only_shards_in_a_checkpoint(train, tmp_path):
    assert train().code == 0
    view = link_checkpoint(train.checkpoints.path(6), tmp_path / "view")
    assert [path.name for path in (view / "iter_0000006").iterdir()] == ["mp_rank_00"]
    assert (view / "latest_checkpointed_iteration.txt").read_text() == "6"


def test_a_step_holds_the_rows_that_mindspeed_would_draw_with_like_lengths_together(tmp_path, capfd):
    write_rows(tmp_path, LENGTHS)
    write_order(tmp_path, RECIPE, range(1, 3), copies=2, micro_batch_size=2)
    order = numpy.load(tmp_path / ORDER_FILE).tolist()

    assert (order[:8], order[24:]) == (ORDER[:8], ORDER[24:])  # The step that is done, and rows left over.
    for start in (8, 16):
        assert sorted(order[start : start + 8]) == sorted(ORDER[start : start + 8])
        pairs = sorted([LENGTHS[row] for row in order[at : at + 2]] for at in range(start, start + 8, 2))
        assert [length for pair in pairs for length in pair] == sorted(
            LENGTHS[row] for row in ORDER[start : start + 8]
        )
    assert "% of the positions are padding" in capfd.readouterr().out


def test_a_flag_that_draws_other_rows_leaves_the_order_to_mindspeed(tmp_path):
    write_rows(tmp_path, LENGTHS)
    recipe = replace(RECIPE, arguments=["--dataloader-type=cyclic"])
    write_order(tmp_path, recipe, range(3), copies=1, micro_batch_size=1)
    assert not list(tmp_path.glob("*.npy"))


@pytest.mark.parametrize(("parts", "multiple", "length"), [(1, 8, 104), (3, 24, 120), (16, 16, 112)])
def test_rows_are_padded_only_so_far_that_sequence_parallelism_can_split_them(parts, multiple, length):
    flags = _schedule(replace(RECIPE, tensor_parallel=parts), 0, 3)
    assert (flags["pad-to-multiple-of"], flags["seq-length"]) == (multiple, length)


def test_a_max_length_that_padding_would_take_beyond_the_models_positions_is_refused(mindspeed):
    refused = mindspeed.run("preprocess", dataset="data", max_length=32768, tensor_parallel=3)
    assert refused.error == "max_length is 32768, and the model can take 32760. Lower it."


def test_an_image_without_mindspeed_is_refused_before_any_npu_is_asked_for(tmp_path):
    settings = {"model": "model", "dataset": "data", "max_length": 8}
    ended = run_step("mindspeed-preprocess", tmp_path, settings, env={"MINDSPEED_LLM_HOME": str(tmp_path)})
    assert "Set MINDSPEED_LLM_HOME" in ended.error
    assert ended.result["bad_input"]


@pytest.mark.training
def test_weights_that_the_converter_would_not_find_are_refused(mindspeed, megatron_python):
    write_files(mindspeed.root / "model", {"model.safetensors": model_files()["model.safetensors"]})
    refused = mindspeed.run("preprocess", python=megatron_python, dataset="data")
    assert refused.error.startswith("The model has no tensor model.embed_tokens.weight")


@pytest.mark.training
def test_the_train_step_starts_the_script_under_torchrun_and_a_lookup_then_finds_it(
    mindspeed, megatron_python
):
    inputs = {"model": "m", "data": "d", "max_length": 100}
    tokens = (
        Workspace(mindspeed.root)
        .produce("mindspeed-tokens", inputs, lambda draft: write_rows(draft, LENGTHS))
        .path
    )
    settings = {"converted": mindspeed.run("convert").outputs["path"], "tokens": tokens, "max_length": 100}
    settings |= {"learning_rate": 1e-5, "global_batch_size": 4, "epochs": 2}

    assert mindspeed.run("train", **settings, look_only=True).outputs == {"cached": False}
    trained = mindspeed.run("train", python=megatron_python, **settings).outputs
    assert (trained["step"], trained["cached"]) == (5, False)
    assert mindspeed.run("train", **settings, look_only=True).outputs["path"] == trained["path"]


@pytest.mark.training
def test_an_export_with_its_rows_mixed_up_is_refused(megatron_python, tmp_path):
    (tmp_path / "steps.zip").write_bytes(build_zip())
    env = os.environ | {"PYTHONPATH": "steps.zip"}
    done = subprocess.run(
        [megatron_python, "-c", SCRAMBLE], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.stdout.split() == ["base", "tuned"]
    assert "k_proj.weight is unlike the base model's" in done.stderr


@pytest.mark.training
def test_megatron_reads_the_dataset_back(megatron_python, tmp_path):
    (tmp_path / "tokens.int32").write_bytes(array("i", [5, 6, 7, 70000, 9]))
    (tmp_path / "answers.bool").write_bytes(bytes([0, 1, 1, 0, 1]))
    (tmp_path / "offsets.int64").write_bytes(array("q", [0, 3, 5]))
    write_indexed(tmp_path, tmp_path)

    command = [
        megatron_python,
        "-c",
        READ_INDEXED,
        tmp_path / "train",
        "input_ids",
        "attention_mask",
        "labels",
    ]
    assert json.loads(subprocess.check_output(command).splitlines()[-1]) == [
        [[5, 6, 7], [70000, 9]],
        [[1, 1, 1], [1, 1]],
        [[-100, 6, 7], [-100, 9]],
    ]
