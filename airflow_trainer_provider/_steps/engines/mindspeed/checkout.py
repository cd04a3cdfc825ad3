"""The image's copy of MindSpeed-LLM, and the folders that its scripts expect."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from ...errors import BadInput, StepError
from ...npu import AUTOLOAD_VARIABLE, with_cann
from ...process import run_program
from ...reporting import say

HOME_VARIABLE = "MINDSPEED_LLM_HOME"
_HOME = "/workspace/MindSpeed-LLM"  # Where its own Dockerfile puts it.
_SCRIPTS = ("convert_ckpt_v2.py", "posttrain_gpt.py")


def find_checkout() -> Path:
    home = Path(os.environ.get(HOME_VARIABLE, _HOME))
    for script in _SCRIPTS:
        if not (home / script).is_file():
            raise BadInput(
                f"The image has no {home / script}. Set {HOME_VARIABLE} in the site's env to the "
                "folder that holds MindSpeed-LLM."
            )
    return home


def run_script(
    script: str, arguments: Sequence[str], on_line: Callable[[str], None] = say, *, before: str = ""
) -> None:
    """`before` is Python to run first, in the script's process."""
    start = f"import runpy, sys; del sys.argv[0]\n{before}\nrunpy.run_path(sys.argv[0], run_name='__main__')"
    env = {AUTOLOAD_VARIABLE: "1", "CUDA_DEVICE_MAX_CONNECTIONS": "1", "PYTHONUNBUFFERED": "1"}
    command = with_cann(["python", *(["-c", start] if before else []), script, *arguments], script)
    try:
        run_program(command, env=env, cwd=find_checkout(), on_line=on_line)
    except StepError as error:
        error.args = (str(error).replace("bash exited", f"{script} exited", 1),)
        raise


def check_shards(checkpoint: Path, *, tensor_parallel: int, pipeline_parallel: int) -> None:
    for tensor in range(tensor_parallel):
        for stage in range(pipeline_parallel):
            name = f"mp_rank_{tensor:02d}" + (f"_{stage:03d}" if pipeline_parallel > 1 else "")
            shard = checkpoint / name / "model_optim_rng.pt"
            if not (shard.is_file() and shard.stat().st_size):
                raise StepError(f"MindSpeed-LLM did not write {shard}. Its log may tell why.")


def link_checkpoint(checkpoint: Path, folder: Path) -> Path:
    """Makes `folder` one whose latest checkpoint is this, with nothing in it but shards."""
    (folder / checkpoint.name).mkdir(parents=True)
    for shard in checkpoint.glob("mp_rank_*"):  # The converter takes whatever it lists first for a shard.
        (folder / checkpoint.name / shard.name).symlink_to(shard)
    (folder / "latest_checkpointed_iteration.txt").write_text(str(int(checkpoint.name.removeprefix("iter_"))))
    return folder
