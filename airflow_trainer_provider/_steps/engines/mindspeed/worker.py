"""One rank of a training: MindSpeed-LLM's own posttrain_gpt.py, watched through what it prints."""

import json
import os
import re
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path

from ... import stacks
from ...errors import StepError
from ...reporting import say
from ...torchrun import is_leader
from ...workspace import Workspace
from ..cadence import NEVER, steps_in
from ..recipe import TokensRecipe
from ..run import COLLECTIVE_MINUTES, TrainingRun, Worker
from .architecture import Flags, architecture, words
from .checkout import check_shards, run_script
from .options import padding_multiple
from .preprocess import PREFIX

_STEPPED = re.compile(r" iteration +(\d+)/ *\d+ \|")
_SAVING = re.compile(r"saving checkpoint at iteration +(\d+)")
_SAVED = re.compile(r"successfully saved checkpoint from iteration +(\d+)")
# As in MindSpeed-LLM's own fine-tuning scripts.
_FIXED: Flags = {
    "stage": "sft",
    "is-instruction-dataset": True,
    "no-pad-to-seq-lengths": True,
    "split": "100,0,0",
    "tokenizer-type": "PretrainedFromHF",
    "transformer-impl": "local",
    "distributed-backend": "nccl",  # MindSpeed turns this into HCCL.
    "ckpt-format": "torch",
    "bf16": True,
    "use-flash-attn": True,
    "use-distributed-optimizer": True,
    "attention-softmax-in-fp32": True,
    "no-masked-softmax-fusion": True,
    "no-gradient-accumulation-fusion": True,
    "calculate-per-token-loss": True,  # Every answer token weighs the same, however a batch is split.
    "distributed-timeout-minutes": COLLECTIVE_MINUTES,
    "attention-dropout": 0,
    "hidden-dropout": 0,
    "lr-decay-style": "cosine",
    "adam-beta2": 0.95,
    "eval-iters": 0,
    "log-interval": 1,
    "exit-on-missing-checkpoint": True,  # Or it would train random weights.
    "exit-signal-handler": True,
    "num-workers": 0,  # SIGTERM would kill the loaders, and the training with them, before it has saved.
}


@dataclass(frozen=True)
class Recipe(TokensRecipe):
    checkpoint_name = "iter_{:07d}"

    converted: str
    tensor_parallel: int
    pipeline_parallel: int
    arguments: list[str]

    def desk(self, workspace: Workspace) -> Path:
        """What the ranks of one job share. Apart from the checkpoints, whose modes MindSpeed-LLM changes."""
        return self.checkpoints(workspace).fence.own / "desk"


class MindSpeedWorker(Worker[Recipe], name="mindspeed-worker"):
    recipe_type = Recipe
    framework = "MindSpeed-LLM"

    def train(self, workspace: Workspace, run: TrainingRun[Recipe]) -> None:
        desk, model = run.recipe.desk(workspace), workspace.path(self.model)
        flags = {
            **_FIXED,
            **architecture(model),
            **_schedule(run.recipe, run.resume_from, run.last),
            "micro-batch-size": self.micro_batch_size,
            "save-interval": steps_in(self.checkpoint_every) or NEVER,
            "tokenizer-name-or-path": model,
            "data-path": desk / PREFIX,
            "load": desk / "load",
            "save": run.checkpoints.drafts,
        }
        for limit in ("HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT"):  # The first is 2 minutes by default.
            os.environ.setdefault(limit, str(60 * COLLECTIVE_MINUTES))
        watcher, ended = _Watcher(run, desk / "steps.jsonl", run.resume_from), threading.Event()
        if os.environ.get("LOCAL_RANK", "0") == "0":
            threading.Thread(target=watcher.relay_until, args=[ended], daemon=True).start()
        try:
            run_script(
                "posttrain_gpt.py", [*words(flags), *run.recipe.arguments], watcher.read, before=self._hooks()
            )
        finally:
            ended.set()
        saved = (
            run.checkpoints.draft(run.last),
            run.checkpoints.path(run.last),
        )  # The leader may be moving it.
        if not is_leader() and any(map(Path.exists, saved)):
            run.saved_step = run.last
        # Only the leader hears why it ended early, and its error is the one shown.
        run.stop_requested = run.saved_step != run.last and (watcher.told_to_stop or not is_leader())

    def _hooks(self) -> str:
        """Python for the script's process."""
        lines = [
            f"sys.path.append({str(Path(sys.argv[0]).resolve())!r})",
            f"from {stacks.__name__} import offer; offer()",
        ]
        if not steps_in(self.checkpoint_every):
            lines += [
                f"from {__package__} import timing; timing.save_by_the_clock({self.checkpoint_every!r})"
            ]
        return "\n".join(lines)


def _schedule(recipe: Recipe, first: int, last: int) -> Flags:
    multiple = padding_multiple(recipe.tensor_parallel)
    return {
        "tensor-model-parallel-size": recipe.tensor_parallel,
        "pipeline-model-parallel-size": recipe.pipeline_parallel,
        "sequence-parallel": recipe.tensor_parallel > 1,
        "pad-to-multiple-of": multiple,
        "seq-length": recipe.max_length + -recipe.max_length % multiple,
        "global-batch-size": recipe.global_batch_size,
        "train-iters": recipe.steps,
        "eval-interval": recipe.steps,
        "exit-interval": last < recipe.steps and last,
        "lr": recipe.learning_rate,
        "lr-warmup-iters": int(recipe.warmup_ratio * recipe.steps),
        "weight-decay": recipe.weight_decay,
        "seed": recipe.seed,
        # On a resume these would start the count, the optimizer and the data all over again.
        **dict.fromkeys(("finetune", "no-load-optim", "no-load-rng"), not first),
    }


@dataclass
class _Watcher:
    """Only the last rank prints the loss, and the leader's log counts, so steps pass through a file."""

    run: TrainingRun[Recipe]
    steps: Path
    step: int
    told_to_stop: bool = False
    _saving: int = 0
    _relayed_bytes: int = 0
    _relaying: threading.Lock = field(default_factory=threading.Lock)

    def read(self, line: str) -> None:
        say(line)
        if stepped := _STEPPED.search(line):
            self._stepped(int(stepped[1]), line)
        elif saving := _SAVING.search(line):
            self._relay()
            self._saving = int(saving[1])
            with self._relaying:
                self.run.saving()
        elif saved := _SAVED.search(line):
            self._saved(int(saved[1]))
        elif "exiting program after receiving SIGTERM" in line:
            self.told_to_stop = True

    def relay_until(self, ended: threading.Event) -> None:
        while not ended.wait(1):
            self._relay()

    def _stepped(self, step: int, line: str) -> None:
        if step != self.step + 1:
            raise StepError(f"MindSpeed-LLM took step {step} after {self.step}. Set force to train afresh.")
        self.step = step
        numbers = {name: float(value) for name, value in re.findall(r"(lm loss|grad norm): (\S+)", line)}
        loss, grad_norm = numbers.get("lm loss", 0), numbers.get("grad norm", 0)  # A loss of 0 is left out.
        self.run.check_finite(step, loss, grad_norm)
        with self.steps.open("a") as steps:
            print(json.dumps([step, loss, grad_norm]), file=steps)

    def _relay(self) -> None:
        with self._relaying:
            if not self.steps.exists():
                return
            with self.steps.open("rb") as steps:  # Opened anew, or NFS would show what it has cached.
                steps.seek(self._relayed_bytes)
                for line in filter(lambda line: line.endswith(b"\n"), steps):
                    self._relayed_bytes += len(line)
                    self.run.stepped(*json.loads(line))
                    if (
                        self.run.step == self._saving > self.run.saved_step
                    ):  # The step has come after its save began.
                        self.run.saving()

    def _saved(self, step: int) -> None:
        """Rank 0 says so once every rank has written its part."""
        layout = {key: getattr(self.run.recipe, key) for key in ("tensor_parallel", "pipeline_parallel")}
        check_shards(self.run.checkpoints.draft(step), **layout)
        self._relay()
        self.run.saved(step)
        self.run.prune()
