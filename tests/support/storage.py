"""A training and its export with no framework: the steps' own code, around files that stand for weights."""

import json
import os
import textwrap

from airflow_trainer_provider._steps.workspace import HOME, Workspace
from tests.support.steps import start_step, write_files, zip_with_probe

MEGABYTE = 1 << 20
# What a volume without shared locks looks like to jobs on two nodes.
NO_LOCKS = "import fcntl; fcntl.flock = lambda *_: None\n"

_WAIT = """
def wait():
    print("at work", flush=True)
    while not (workspace.root / "go").exists():
        time.sleep(0.02)
"""

_TRAIN = """
from .engines.recipe import TokensRecipe
from .engines.train import TrainOnTokens

class Recipe(TokensRecipe):
    checkpoint_name = "step-{{}}"

job = TrainOnTokens(learning_rate=1, global_batch_size=1, max_length=8, max_steps=3, **{settings})
recipe = Recipe(**job.base_recipe(0))

def run():
    checkpoints = recipe.checkpoints(workspace)
    for step in range(checkpoints.latest(job.last_step(3)) + 1, job.last_step(3) + 1):
        checkpoints.draft(step).mkdir()
        weights = checkpoints.draft(step) / "weights"
        weights.write_bytes(os.urandom({size}))
        {saving}
        checkpoints.seal(step, {{"origin": job.origin(), "settings": recipe.settings()}})
        checkpoints.prune(step, 2)

return job.train(workspace, recipe, 3, run)
"""

_EXPORT = """
import shutil
record = workspace.whole({checkpoint!r})

def build(draft):
    shutil.copyfile(workspace.path({checkpoint!r}) / "weights", draft / "model.safetensors")

return workspace.produce("models", record["facts"], build).outputs()
"""

_COUNTING = """
def read():
    return int(open("/proc/self/io").read().split()[1])

def body():
{body}

before = read()
return {{**body(), "read": read() - before}}
"""


def start(root, body, *, before="", run="run", image="", job="", python=None, **modes):
    """`body` may call `wait()`, which says "at work" and returns once the PVC has a file `go`."""
    archive = zip_with_probe(_WAIT + textwrap.dedent(before) + "\n" + textwrap.dedent(body))
    env = {"AIRFLOW_TRAINER_RUN": run, "AIRFLOW_TRAINER_IMAGE": image, "AIRFLOW_TRAINER_GENERATION": job}
    return start_step(
        "probe", root, modes, archive=archive, env=env, **({"python": python} if python else {})
    )


def run(root, body, **options):
    with start(root, body, **options) as step:
        return step.finish()


def counting_reads(body):
    """Adds to the outputs `read`, the bytes that the step read."""
    return _COUNTING.format(body=textwrap.indent(textwrap.dedent(body), "    "))


def produce(root, kind, files, **inputs):
    return Workspace(root).produce(kind, inputs, lambda draft: write_files(draft, files) and {"rows": 1})


def tokens(root, content=b"tokens"):
    return produce(root, "tokens", {"rows": content}, max_length=8)


def training(root, *, size=64, saving="pass", **settings):
    """Three steps, each saved. `saving` runs before each seal, and knows `step` and `weights`."""
    settings = {"model": "base", **settings}
    settings["tokens"] = settings.get("tokens") or tokens(root).path
    return _TRAIN.format(settings=settings, size=size, saving=saving)


def export(checkpoint):
    return _EXPORT.format(checkpoint=checkpoint)


def zero(file):
    """Keeps its size, and its time of modification."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(before.st_size // 2)
        stream.write(bytes(16))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def rot(root, file):
    """As a failing disk does it: nothing that `stat` shows tells of the change."""

    def state():
        status = file.stat()
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    before = state()
    zero(file)
    for memo in (root / HOME).glob("checksums/*"):
        if (known := json.loads(memo.read_text()))["state"] == before:
            memo.write_text(json.dumps(known | {"state": state()}))


def age(root, days):
    for path in root.rglob("*"):
        os.utime(path, (0, path.stat().st_mtime - days * 86400))
