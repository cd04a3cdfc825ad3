"""What a pod says when it is told to stop, under the real torchrun."""

import re

import psutil
import pytest

from airflow_trainer_provider._steps.stacks import PREFIX
from tests.support.conditions import wait_until
from tests.support.steps import start_step, zip_with_probe

pytestmark = pytest.mark.training

RANKS = """
import ctypes, signal, threading
from . import stacks, torchrun

def deadlocked_with_the_gil():
    mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex)
    print("ready", flush=True); libc.pthread_mutex_lock(mutex)

if "RANK" not in os.environ:
    stacks._ANSWER_SECONDS = 5  # The machine may be busy.
    torchrun.torchrun(Probe(), processes=3)
stacks.offer()
if {is_stalled}:
    stacks._LATE_SECONDS = 0
    stacks.stepped(0)
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    deadlocked_with_the_gil()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
stacks.stepped(100)
print("ready", flush=True)
signal.sigwait([signal.SIGTERM])
print("saved", flush=True)
return {{}}
"""


def start_ranks(python, root, *, is_stalled):
    return start_step(
        "probe", root, python=python, archive=zip_with_probe(RANKS.format(is_stalled=is_stalled))
    )


def wait_for_ranks(pod):
    while pod.log.count("ready") < 3:
        pod.wait_for_line("ready")
    return {rank.environ()["RANK"]: rank for rank in psutil.Process(pod.process.pid).children()}


def test_a_stall_shows_where_each_rank_is_and_names_one_that_cannot_answer(megatron_python, tmp_path):
    with start_ranks(megatron_python, tmp_path, is_stalled=True) as pod:
        ranks = wait_for_ranks(pod)
        try:
            ranks["1"].suspend()
            wait_until(lambda: ranks["1"].status() == psutil.STATUS_STOPPED)
            pod.process.terminate()
            pod.wait_for_line("did not answer")
        finally:
            for rank in ranks.values():
                rank.kill()
        pod.finish()
    shown = [line.removeprefix(PREFIX) for line in pod.log.splitlines() if line.startswith(PREFIX)]
    assert shown[0] == "Ranks 0, 2 at, innermost call first:"
    assert re.fullmatch(r"  deadlocked_with_the_gil \(.*probe.py:\d+\)", shown[1])
    assert shown[-2].startswith("  another thread: wait (")
    assert shown[-1] == "Rank 1 did not answer: its process is stopped."


def test_a_preemption_in_a_long_step_shows_none_and_saves(llamafactory_python, tmp_path):
    with start_ranks(llamafactory_python, tmp_path, is_stalled=False) as pod:
        wait_for_ranks(pod)
        pod.process.terminate()
        ended = pod.finish()
    assert (ended.code, ended.log.count("saved"), PREFIX in ended.log) == (143, 3, False)
