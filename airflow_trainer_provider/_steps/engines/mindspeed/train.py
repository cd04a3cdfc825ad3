"""The `mindspeed-train` step."""

import shlex
import shutil
from dataclasses import dataclass

from ...errors import BadInput
from ...files import make_readable
from ...npu import hide_npu
from ...step import Checkpoint
from ...torchrun import is_first_node
from ...workspace import Workspace
from ..train import TrainOnTokens
from .checkout import link_checkpoint
from .convert import CONVERTED
from .options import MindSpeedOptions
from .order import write_order
from .preprocess import PREFIX
from .worker import MindSpeedWorker, Recipe


@dataclass(frozen=True, kw_only=True)
class Train(TrainOnTokens, MindSpeedOptions, name="mindspeed-train"):
    converted: str

    def run(self, workspace: Workspace) -> Checkpoint:
        hide_npu()  # From torchrun. The script that each rank starts sees it.
        split = workspace.whole(self.converted)["inputs"]
        if (split["tensor_parallel"], split["pipeline_parallel"]) != (
            self.tensor_parallel,
            self.pipeline_parallel,
        ):
            raise BadInput(
                "The model was converted for another tensor or pipeline parallelism. Convert it again."
            )
        recipe = Recipe(
            **self.base_recipe(self.epochs * self.rows(workspace) / self.global_batch_size),
            converted=self.converted,
            tensor_parallel=self.tensor_parallel,
            pipeline_parallel=self.pipeline_parallel,
            arguments=shlex.split(self.arguments),
        )
        checkpoints = recipe.checkpoints(workspace)

        def run() -> None:
            if not is_first_node():
                return self.run_workers(workspace, MindSpeedWorker, recipe)
            last = self.last_step(recipe.steps)
            steps = range(checkpoints.latest(last), last)
            copies = self.world_size // (self.tensor_parallel * self.pipeline_parallel)
            lay_desk(workspace, recipe, steps, copies=copies, micro_batch_size=self.micro_batch_size)
            try:
                return self.run_workers(workspace, MindSpeedWorker, recipe)
            finally:
                make_readable(checkpoints.folder)

        return self.train(workspace, recipe, recipe.steps, run)


def lay_desk(
    workspace: Workspace, recipe: Recipe, steps: range, *, copies: int, micro_batch_size: int
) -> None:
    """Links to the weights and the data, as MindSpeed-LLM writes beside the data, and not atomically."""
    desk, first = recipe.desk(workspace), steps.start
    shutil.rmtree(desk, ignore_errors=True)
    start = (
        recipe.checkpoints(workspace).path(first) if first else workspace.path(recipe.converted) / CONVERTED
    )
    link_checkpoint(start, desk / "load")
    for file in workspace.path(recipe.tokens).glob(f"{PREFIX}_*"):
        (desk / file.name).symlink_to(file)
    write_order(desk, recipe, steps, copies=copies, micro_batch_size=micro_batch_size)
