"""What the engine decides for accelerators, in the real environment and without one."""

import shutil
import signal

import pytest

from tests.support.steps import run_step, zip_with_probe

pytestmark = pytest.mark.training

SET_UP = """
from types import SimpleNamespace
from .engines.cadence import Cadence
from .engines.run import TrainingRun
from .engines.llamafactory.watcher import Watcher
from .engines.llamafactory.worker import Recipe, _arguments

def recipe(device, **options):
    return Recipe("tokens", 8, 64, 1e-4, 0.0, 0.0, 4, 1, "lora", options, device, 1)

checkpoints = recipe("cuda").checkpoints(workspace)
run = TrainingRun(recipe("cuda"), checkpoints, 8, Cadence(2, 1))
watcher = Watcher(run, workspace.root / "model", workspace.root / "validation.jsonl")
state = SimpleNamespace(global_step=2)
"""
PRECISIONS = """
import transformers.utils

def chosen(device, has_bfloat16, **options):
    transformers.utils.is_torch_bf16_gpu_available = lambda: has_bfloat16
    arguments = _arguments(recipe(device, **options), 1, 1)
    return [name for name in ("bf16", "fp16", "pure_bf16") if arguments.get(name)]

def survives_an_overflow(fp16):
    control, logs = SimpleNamespace(should_save=False), {"loss": 1, "grad_norm": float("inf")}
    try:
        watcher.on_log(SimpleNamespace(fp16=fp16), state, control, logs=logs)
    except errors.BadInput:
        return False
    return True

return {
    "cpu": chosen("cpu", True),
    "new GPU": chosen("cuda", True),
    "old GPU": chosen("cuda", False),
    "npu": chosen("npu", False),
    "asked for": chosen("cuda", True, fp16=True),
    "survives an overflow": [survives_an_overflow(fp16) for fp16 in (True, False)],
    "seconds that ranks wait": _arguments(recipe("cuda"), 1, 1)["ddp_timeout"],
}
"""
KILLED_WHILE_VALIDATING = """
watcher.run.loss, model = 1.0, SimpleNamespace(eval=lambda: os.kill(os.getpid(), 9))
with checkpoints.claimed(idling=False):
    checkpoints.draft(2).mkdir(parents=True)
    (checkpoints.draft(2) / "weights").write_text("whole")
    watcher.on_save(SimpleNamespace(world_size=1), state, None, model=model, processing_class=None)
"""
ENDED_JUST_AFTER_A_COLLECTIVE = """
import contextlib, faulthandler, torch
from torch import distributed
from .engines.llamafactory.watcher import Ended

for _ in range(10):
    faulthandler.dump_traceback_later(60, exit=True)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    distributed.all_gather([torch.zeros(200_000)], torch.ones(200_000), async_op=True)
    with contextlib.suppress(Ended):
        watcher.on_train_end()
    del model
return {"in a group": distributed.is_initialized()}
"""
QLORA_ON_EXPERTS = """
import torch, transformers as hf
from llamafactory.hparams import FinetuningArguments, ModelArguments
from llamafactory.model import load_model, load_tokenizer
from .engines.llamafactory.loading import has_experts

sizes = {"vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
config = hf.Qwen3MoeConfig(**sizes, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
hf.Qwen3MoeForCausalLM(config).to(torch.bfloat16).save_pretrained(folder := workspace.root / "model")
chosen = _arguments(Recipe("tokens", 8, 64, 1e-4, 0.0, 0.0, 4, 1, "qlora", {}, "cuda", 1), 1, 1, has_experts(folder))
arguments = ModelArguments(str(folder), **{name: chosen[name] for name in ("quantization_bit", "upcast_layernorm")})
arguments.compute_dtype = torch.bfloat16
model = load_model(load_tokenizer(arguments)["tokenizer"], arguments, FinetuningArguments(), is_trainable=True)
with torch.autocast("cpu", torch.bfloat16):
    loss = model(input_ids=torch.arange(8)[None], labels=torch.arange(8)[None]).loss
loss.backward()
return {"finite": bool(loss.isfinite())}
"""


@pytest.fixture
def probe(llamafactory_python, tmp_path):
    pod = {"python": llamafactory_python, "env": {"RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}}
    return lambda body: run_step("probe", tmp_path, archive=zip_with_probe(SET_UP + body), **pod)


def test_the_precision_suits_the_device_and_only_float16_may_overflow(probe):
    assert probe(PRECISIONS).outputs == {
        "cpu": [],
        "new GPU": ["bf16"],
        "old GPU": ["fp16"],
        "npu": ["bf16"],
        "asked for": ["fp16"],
        "survives an overflow": [True, False],
        "seconds that ranks wait": 3600,
    }


def test_a_kill_during_validation_costs_no_checkpoint(probe, tiny_llama, tmp_path):
    (tmp_path / "model").symlink_to(tiny_llama)
    assert probe(KILLED_WHILE_VALIDATING).code == -signal.SIGKILL
    assert probe('return {"latest": checkpoints.latest(8)}').outputs == {"latest": 2}


def test_a_rank_does_not_hang_as_its_training_ends(probe):
    assert probe(ENDED_JUST_AFTER_A_COLLECTIVE).outputs == {"in a group": False}


@pytest.mark.soak
def test_qlora_trains_a_model_with_experts_in_half_precision(probe, tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path / "model")
    assert probe(QLORA_ON_EXPERTS).outputs == {"finite": True}
