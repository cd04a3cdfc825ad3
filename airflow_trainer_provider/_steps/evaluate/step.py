"""The `evaluate` step: measures a model and its baseline alike. Each model's scores are kept on the PVC."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..data.template_files import has_template, template_of
from ..engines.options import TrainingOptions
from ..errors import BadInput, NotMadeYet
from ..models import origin_of, was_trained_trusting_its_code
from ..reporting import say
from ..step import Metrics, next_job, option
from ..workspace import Workspace
from .answers import SHOWN_BYTES, as_text, question_like, shorten
from .benchmarks import (
    check_benchmarks,
    check_names,
    choose_metric,
    harness_version,
    run_command,
    run_harness,
)
from .devices import Measuring, only_looking, open_devices, visible
from .losses import MOST_ROWS, RULES, SPLITS, measure, sample_splits
from .scores import LOSSES, MEASURES


@dataclass(frozen=True, kw_only=True)
class Evaluate(Measuring[Metrics], name="evaluate"):
    """Losses are per trained token, on at most `max_rows` rows of each split. An empty split has None."""

    tuned: str
    base: str | None = None
    dataset: str | None = None
    code: str | None = None
    packages: str | None = None
    image: str = ""
    env_digest: str = ""  # Of the task's own variables.
    max_length: int = option(TrainingOptions.max_length, "Tokens in a row.", ge=2)
    max_rows: int = option(MOST_ROWS, "The most rows of each split.", called="evaluation_rows", ge=1)
    prompt: str = option("", "Asked of both models. By default, one from the data.", max_length=10_000)
    benchmarks: list[str] = option([], "Tasks of lm-evaluation-harness.", check=check_benchmarks)
    harness_args: list[str] = option([], "More arguments of lm_eval.")
    command: list[str] = option([], "A program that scores a model.")
    lower_is_better: list[str] = option([], "Which of the command's scores are so.")

    def credentials(self) -> tuple[str, ...]:
        return ("HF_TOKEN", "CA_CERTIFICATE") if self.benchmarks else ()  # For the tasks' datasets.

    def run(self, workspace: Workspace) -> Metrics:
        open_devices(self.device if self.held else "cpu")
        named = {"base": self.base, "tuned": self.tuned}
        models = {name: workspace.path(path) for name, path in named.items() if path}
        if self.held is None and (wanted := self.wanted(models.values())):
            for held in (wanted, 0):  # Scores from either place will do, if all are from the same.
                with suppress(NotMadeYet):
                    return replace(self, held=held)._measure(only_looking(workspace), models)
            return _moving_to(wanted)
        if self.held and (self.dataset or self.benchmarks):  # A command may use them without PyTorch.
            count = self._wanted_on_sight(models)
            if not count or count > self.held:
                return _moving_to(count)
        return self._measure(workspace, models)

    def _wanted_on_sight(self, models: dict[str, Path]) -> int:
        """Now that PyTorch can tell what the accelerators are."""
        try:
            if memories := visible()[1]:
                return self.wanted(models.values(), min(memories))
        except RuntimeError as error:  # As for a driver that is too old, or a torch_npu that cannot load.
            say(f"PyTorch says: {error}")
        problem = "PyTorch sees none of this job's accelerators. Check the site's runtime class and the image"
        if self.accelerators:
            raise BadInput(f"{problem}, or set evaluation_accelerators to 0.")
        say(f"Warning: {problem}.")
        return 0

    @property
    def _place(self) -> dict[str, str]:
        """Part of a key, as accelerators compute in a coarser type, and two models must be measured alike."""
        return {"device": self.device} if self.held else {}

    def _measure(self, workspace: Workspace, models: dict[str, Path]) -> Metrics:
        trusted = was_trained_trusting_its_code(models["tuned"])
        metrics: dict[str, Any] = {"base": None, **{name: {} for name in models}}
        if self.dataset:
            metrics |= self._losses(workspace, workspace.path(self.dataset), models, trusted)
        if self.benchmarks or self.command:
            for name, folder in models.items():
                metrics[name]["scores"], metrics["lower_is_better"] = self._scores(
                    workspace, folder, trusted, metrics[name].keys() & MEASURES
                )
                for score, value in metrics[name]["scores"].items():
                    say(f"The {name} model's {score} is {value:.4f}.")
            for texts, key in [(metrics, "prompt"), *((metrics[name], "answer") for name in models)]:
                if key in texts:  # The scores too must fit in the pod's result.
                    texts[key] = shorten(texts[key], SHOWN_BYTES // 4)
        return Metrics(metrics, cached=not workspace.has_built)

    def _losses(self, workspace: Workspace, dataset: Path, models: dict[str, Path], trusted: bool) -> Metrics:
        rows = sample_splits(dataset, self.max_rows)
        question = question_like(rows["train"][0], self.prompt)
        inputs = {
            "data": [workspace.fingerprint(dataset / f"{split}.jsonl") for split in SPLITS],
            "max_length": self.max_length,
            "max_rows": self.max_rows,
            "prompt": self.prompt,
            **self._place,
        }

        def losses(name: str, model: Path) -> dict[str, Any]:
            fingerprint = workspace.fingerprint(model)
            template = _borrowed_template(model, fingerprint, models["tuned"])
            facts = workspace.produce(
                "evaluations",
                {"model": fingerprint, **inputs, **({"template": template} if template else {})},
                lambda _: measure(model, rows, question, self.max_length, trusted, template),
                rules=RULES,
            ).facts
            found = (f"{score} {facts[score]:.4f}" for score in MEASURES if facts.get(score) is not None)
            say(f"The {name} model has {', '.join(found) or 'no score'}.")
            return facts

        return Metrics(
            prompt=shorten(as_text(question)),
            **{name: losses(name, model) for name, model in models.items()},
            **{f"{split}_rows": len(rows[split]) for split in SPLITS},
        )

    def _scores(
        self, workspace: Workspace, model: Path, trusted: bool, measured: set[str]
    ) -> tuple[dict[str, float], list[str]]:
        """And the names of those that are better when they are lower. None may be among the `measured`."""
        code, dataset = (workspace.path(path) if path else None for path in (self.code, self.dataset))
        common = {
            "model": workspace.fingerprint(model),
            "code": code and workspace.fingerprint(code),
            # A new grader scores the baseline again too, or the two could not be compared.
            "packages": self.packages,
            "image": self.image,
            "env": self.env_digest,
            **self._place,
        }
        scores, lower = {}, list(self.lower_is_better)

        @cache  # Also under `force`, a task runs once for all of its metrics.
        def metrics_of(task: str) -> Any:
            inputs = {"task": task, "args": self.harness_args, "harness": harness_version()}
            scoring = partial(run_harness, workspace, model, task, self.harness_args, code, trusted)
            return workspace.produce("evaluations", common | inputs, scoring).facts["metrics"]

        for benchmark in self.benchmarks:
            metric = choose_metric(benchmark, metrics_of(benchmark.partition(":")[0]))
            scores[benchmark] = metric["score"]
            lower += [] if metric["higher_is_better"] else [benchmark]
        if self.command:
            inputs = {"command": self.command, "data": dataset and workspace.fingerprint(dataset)}
            scoring = partial(run_command, model, self.command, code, dataset)
            own = workspace.produce("evaluations", common | inputs, scoring).facts
            if taken := own.keys() & {*scores, *LOSSES, *measured}:
                raise BadInput(f"The command reports {min(taken)}, which is another score's name. Rename it.")
            scores |= own
        check_names(scores)
        if unknown := set(lower) - scores.keys():
            raise BadInput(f"lower_is_better names {min(unknown)}, and the scores are {', '.join(scores)}.")
        return scores, sorted(set(lower))


def _moving_to(accelerators: int) -> Metrics:
    return Metrics(next_job(accelerators, held=accelerators))


def _borrowed_template(model: Path, fingerprint: str, tuned: Path) -> str:
    """The tuned model's, for a baseline that has none, or that it was trained from with another."""
    origin = origin_of(tuned)
    if origin.get("chat_template") and origin["fingerprints"]["model"] == fingerprint:
        return str(origin["chat_template"])
    return template_of(tuned) if has_template(tuned) and not has_template(model) else ""
