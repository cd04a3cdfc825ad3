"""Stands in for MindSpeed-LLM's scripts, which need an NPU: prints their lines, and fails as FAULT says."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

fault = os.environ.get("FAULT")
Path(os.environ["ARGUMENTS"]).write_text(json.dumps(sys.argv[1:]))
print(*(f"{name}={value}" for name, value in os.environ.items() if name.startswith("HCCL_")))


def option(name, default=None):
    return sys.argv[sys.argv.index(name) + 1] if name in sys.argv else default


def save(folder, step):
    shard = Path(folder, f"iter_{step:07d}", "mp_rank_00", "model_optim_rng.pt")
    shard.parent.mkdir(parents=True)
    shard.write_text("" if fault == "empty shard" else "weights")


if fault == "nothing":
    sys.exit(0)
if fault == "crash":
    sys.exit("out of memory")
if "--save-dir" in sys.argv:
    save(option("--save-dir"), 1)
    sys.exit(0)

tracker = Path(option("--load"), "latest_checkpointed_iteration.txt")
first = 0 if "--finetune" in sys.argv or fault == "restart" else int(tracker.read_text())
total = int(option("--train-iters"))
args = SimpleNamespace(save_interval=int(option("--save-interval")))
training = sys.modules.get("mindspeed_llm.training.training")  # Imported only to be hooked.
last = 1 if fault == "sigterm elsewhere" else int(option("--exit-interval", total))
for step in range(first + 1, last + 1):
    numbers = "grad norm: nan" if fault == "nan" else f"lm loss: {1 / step:.6E} | grad norm: 2.000"
    print(f" [2026-01-01 00:00:00] iteration {step:8d}/{total:8d} | learning rate: 1.0E-05 | {numbers} |")
    if training:
        training.get_args = lambda: args
        training.training_log({}, {}, 1e-5, None, step, 1.0)
    if step == last or step % args.save_interval == 0:
        print(f"saving checkpoint at iteration {step:7d} to {option('--save')} in torch format")
        save(option("--save"), step)
        print(f"  successfully saved checkpoint from iteration {step:7d} to {option('--save')}")
if fault == "sigterm elsewhere":
    print("[exiting program after receiving SIGTERM.] datetime: 2026-01-01 00:00:00")
