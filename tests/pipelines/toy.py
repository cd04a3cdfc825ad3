"""A whole engine. Its model is one number, which every step moves toward a goal."""

from dataclasses import dataclass

from ..export.step import ExportModel
from ..files import read_json, write_json
from ..step import Checkpoint, option
from .base import Engine
from .cadence import Cadence
from .options import TrainingOptions
from .recipe import TokensRecipe
from .run import TrainingRun
from .train import Train


@dataclass(frozen=True, kw_only=True)
class ToyOptions(TrainingOptions):
    goal: float = option(1, "Where the number should end.", gt=0)


@dataclass(frozen=True)
class Recipe(TokensRecipe):
    checkpoint_name = "step-{}"

    goal: float


@dataclass(frozen=True, kw_only=True)
class ToyTrain(Train, ToyOptions, name="toy-train"):
    dataset: str

    def run(self, workspace) -> Checkpoint:
        recipe = Recipe(self.dataset, self.max_steps, 0, self.learning_rate, 0, 0, 0, 0, self.goal)

        def work():
            run = TrainingRun(
                recipe, recipe.checkpoints(workspace), self.last_step(recipe.steps), Cadence(1, 1)
            )
            number = read_json(run.checkpoints.path(run.resume_from) / "number") or 0
            for step in range(run.resume_from + 1, run.last + 1):
                number += self.learning_rate * (self.goal - number)
                run.stepped(step, self.goal - number, 0)
                run.checkpoints.draft(step).mkdir()
                write_json(run.checkpoints.draft(step) / "number", number)
                run.saved(step)

        return self.train(workspace, recipe, recipe.steps, work)


class ToyExport(ExportModel, name="toy-export"):
    engine = "toy"

    def write(self, workspace, source, record, draft):
        write_json(draft / "number", number := read_json(source / "number"))
        return {"number": number}


ENGINE = Engine(name="toy", image="plain", options=ToyOptions, train=ToyTrain, export=ToyExport)
