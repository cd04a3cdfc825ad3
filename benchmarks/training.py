"""Padding, balance and speed of real trainings, beside the first release's: `python -m benchmarks.training`.

Writes benchmarks/training.json, and exits 1 if a target is missed. docs/performance.md gives the method.
"""

import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from airflow_trainer_provider._local.environments import bin_dir_for
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._steps.bundle import build_zip
from airflow_trainer_provider._steps.catalog import engines
from benchmarks.releases import FIRST_RELEASE, ROOT, first_release
from tests.support.steps import run_step, start_step
from tests.support.training import losses, write_dataset

SUPPORT = ROOT / "tests" / "support"
ROWS, STEP, RANKS, WIDTH = 96, 16, 2, 512
DATA = {"model": "model", "dataset": "data", "max_length": 1024}
TRAINING = {"global_batch_size": STEP, "micro_batch_size": 4, "processes": RANKS, "epochs": 2}
TRAINING |= {"learning_rate": 1e-4, "warmup_ratio": 0, "max_length": DATA["max_length"]}
SUBJECTS: dict[str, tuple[str, Object]] = {
    "Megatron, data parallel": ("megatron", {}),
    "Megatron, pipeline parallel": ("megatron", {"pipeline_parallel": RANKS}),
    "LlamaFactory, data parallel": ("llamafactory", {"method": "full"}),
}
MOST_PADDING, MOST_IMBALANCE, LEAST_SPEEDUP, MOST_LOSS_DIFFERENCE = 0.05, 1.15, 1.8, 1e-4


def write_inputs(root: Path) -> None:
    subprocess.run(
        [python_of("megatron"), SUPPORT / "make_tiny_llama.py", root / "model", str(WIDTH)], check=True
    )
    chance = random.Random(0)

    def text(median: int, most: int) -> str:  # The model's tokens are bytes.
        length = min(most, math.ceil(chance.lognormvariate(math.log(median), 1)))
        return "".join(chance.choices("abcdefg ", k=length))

    write_dataset(
        root / "data", [[("user", text(40, 200)), ("assistant", text(120, 780))] for _ in range(ROWS)]
    )


def python_of(engine: str) -> str:
    image = engines()[engine].image
    assert image
    return str(bin_dir_for(image) / "python")


def first_releases_steps(folder: Path) -> bytes:
    build = "from airflow_trainer_provider._steps.bundle import build_zip; open(1, 'wb').write(build_zip())"
    return subprocess.check_output([sys.executable, "-c", build], cwd=first_release(folder))


def train(root: Path, steps: bytes, engine: str, options: Object) -> Object:
    """Two epochs, of which the second is timed."""
    pod = {"python": python_of(engine), "archive": steps}
    tokens = run_step(f"{engine}-preprocess", root, DATA, **pod).outputs["path"]
    inputs = {"dataset": "data"}
    if engine == "megatron":
        inputs = {"converted": run_step("megatron-convert", root, {"model": "model"}, **pod).outputs["path"]}
    (noted := root / "positions").mkdir()
    env = {"PYTHONPATH": str(SUPPORT / "positions"), "POSITIONS": str(noted), "OMP_NUM_THREADS": "1"}
    settings = {"model": "model", "tokens": tokens, **inputs, **TRAINING, **options}
    with start_step(f"{engine}-train", root, settings, env=env, **pod) as running:
        running.wait_for_line(f'"step": {ROWS // STEP},')
        started = time.monotonic()
        running.wait_for_line(f'"step": {2 * ROWS // STEP},')
        seconds = time.monotonic() - started
        ended = running.finish()
    assert ended.code == 0, ended.log

    in_answer = next(root.glob("**/answers.bool")).read_bytes()
    copies = [positions_by_step(file, 2 * ROWS // STEP) for file in noted.iterdir()]
    computed = sum(map(sum, copies))
    needed = len(in_answer) - (ROWS if engine == "megatron" else 0)  # It skips each row's last token.
    return {
        "padding": round(1 - 2 * needed / computed, 4),
        "busiest_over_mean": round(len(copies) * sum(map(max, zip(*copies, strict=True))) / computed, 3),
        "answer_tokens_a_second": round(sum(in_answer) / seconds),
        "losses": list(losses(ended.log).values()),
    }


def positions_by_step(file: Path, steps: int) -> list[int]:
    batches = [math.prod(map(int, line.split())) for line in file.read_text().splitlines()]
    each = len(batches) // steps
    return [sum(batches[start : start + each]) for start in range(0, len(batches), each)]


def compare(before: Object, now: Object) -> Object:
    speedup = now["answer_tokens_a_second"] / before["answer_tokens_a_second"]
    apart = max(abs(a - b) for a, b in zip(before.pop("losses"), now.pop("losses"), strict=True))
    met = (
        now["padding"] <= MOST_PADDING
        and now["busiest_over_mean"] <= MOST_IMBALANCE
        and speedup >= LEAST_SPEEDUP
        and apart <= MOST_LOSS_DIFFERENCE
    )
    figures = {"speedup": round(speedup, 2), "largest_loss_difference": round(apart, 6), "met": met}
    return {FIRST_RELEASE: before, "now": now, **figures}


def main() -> int:
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(inputs := Path(scratch, "inputs"))
        releases = first_releases_steps(Path(scratch)), build_zip()
        for name, (engine, options) in SUBJECTS.items():
            roots = (shutil.copytree(inputs, Path(scratch, f"{name} {number}")) for number in (1, 2))
            results[name] = compare(
                *(train(root, steps, engine, options) for root, steps in zip(roots, releases, strict=True))
            )
            print(name, json.dumps(results[name]), flush=True)
    written = {"format": 1, "cores": os.cpu_count(), "subjects": results}
    Path(__file__).with_name("training.json").write_text(json.dumps(written, indent=2) + "\n")
    return 0 if all(each["met"] for each in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
