"""The launcher, with real processes and real gloo ranks."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from airflow_trainer_provider._steps.faults import RESTART_CODE, RESTARTS_VARIABLE, find_fault
from airflow_trainer_provider._steps.own_code.bare import LAUNCHER, under_launcher
from tests.support.processes import signal_family
from tests.support.steps import Running, run_step, zip_with_probe

RESTARTS = {RESTARTS_VARIABLE: "1"}
WATCHDOG = "[E302 ProcessGroupNCCL.cpp:6] Watchdog caught collective operation timeout"
RESET = "raise RuntimeError('[gloo/transport/tcp/pair.cc:534] Connection closed by peer')"


@pytest.fixture
def start(tmp_path):
    """Starts a bare command as its pod would."""

    @contextmanager
    def started(command, env, options):
        result = tmp_path / f"result-{env.get('PET_NODE_RANK')}"
        result.touch()
        command, files = under_launcher(command)
        if not (archive := tmp_path / "launcher.zip").exists():
            archive.write_bytes(files[LAUNCHER])
        command = [sys.executable, *(archive if each == LAUNCHER else each for each in command[1:])]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, **options}
        env = {**os.environ, "AIRFLOW_TRAINER_RESULT": str(result), **env}
        with subprocess.Popen(command, env=env, **options) as process:
            try:
                yield Running(process, result)
            finally:
                if process.poll() is None:
                    signal_family(process, signal.SIGKILL)

    with ExitStack() as stack:
        yield lambda *command, env=RESTARTS, **options: stack.enter_context(started(command, env, options))


def python(code):
    return sys.executable, "-c", f"import os, signal, sys, time\n{code}"


@pytest.mark.parametrize(
    ("code", "exit_code"),
    [
        ("pass", 0),
        ("sys.exit(3)", 3),
        ("sys.exit(75)", RESTART_CODE),
        (RESET, RESTART_CODE),
        (f"print({WATCHDOG!r}, flush=True); os.abort()", RESTART_CODE),
        ("raise ValueError('cannot parse Connection closed by peer')", 1),
        ("raise RuntimeError('CUDA error: uncorrectable ECC error encountered')", 1),
        (f"try: 1 / 0\nfinally: {RESET}", 1),
        ("print('RuntimeError: Connection reset by peer')", 0),
        ("print('RuntimeError: Connection reset by peer', flush=True); os.kill(os.getpid(), 9)", 137),
    ],
)  # fmt: skip
def test_only_a_passing_fault_changes_the_exit_code(start, tmp_path, code, exit_code):
    assert start(*python(code), cwd=tmp_path).finish().code == exit_code


def test_without_the_variable_the_code_is_the_childs(start):
    assert start(*python(RESET), env={}).finish().code == 1


def test_the_line_is_left_in_the_termination_message(start):
    assert start(*python(RESET)).finish().error.endswith("Connection closed by peer")


def test_that_line_holds_no_secret(start):
    said = "Connection reset by peer: https://me:pw@host/a?sig=s3cr3t with hf_0123456789"
    program = python(f"raise ConnectionResetError({said!r})")
    error = start(*program, env=RESTARTS | {"HF_TOKEN": "hf_0123456789"}).finish().error
    assert error.endswith("Connection reset by peer: https://host/a with ***")


@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)", RESET])
def test_the_programs_own_message_is_kept(start, ending):
    write = f"open(os.environ['AIRFLOW_TRAINER_RESULT'], 'w').write('{json.dumps({'a': 1})}')"
    assert start(*python(f"{write}\n{ending}")).finish().result == {"a": 1}


def test_output_passes_byte_for_byte_and_before_its_line_ends(start):
    code = "os.write(1, b'\\r 5%\\xff'); os.write(2, b'err'); os.read(0, 1); sys.stdout.buffer.write(b'x' * 3_000_000)"
    process = start(*python(code), text=False, stdin=subprocess.PIPE, stderr=subprocess.PIPE).process
    assert (process.stdout.read(5), process.stderr.read(3)) == (b"\r 5%\xff", b"err")
    assert process.communicate(b"\n") == (b"x" * 3_000_000, b"")


def test_a_terminal_stays_one(start):
    ours, theirs = os.openpty()
    assert start(*python("sys.exit(not os.isatty(1))"), stdout=theirs).process.wait() == 0
    for each in (ours, theirs):
        os.close(each)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP])
def test_signals_are_passed_on(start, number):
    pod = start(
        *python(
            f"signal.signal({number:d}, lambda *_: os._exit(9)); print('up', flush=True); time.sleep(600)"
        )
    )
    pod.wait_for_line("up")
    pod.process.send_signal(number)
    assert pod.finish().code == 9


def test_a_pod_that_was_told_to_stop_asks_for_no_restart(start):
    pod = start(
        *python(f"def stop(*_): {RESET}\nsignal.signal(15, stop); print('up', flush=True); time.sleep(600)")
    )
    pod.wait_for_line("up")
    pod.process.terminate()
    assert pod.finish().code == 1


def test_one_of_several_nodes_lingers_until_it_is_stopped(start):
    pod = start(*python(RESET), env=RESTARTS | {"PET_NNODES": "2"})
    pod.wait_for_line("so that the job restarts")
    pod.process.terminate()
    assert pod.finish().code == 143


def test_a_process_that_is_left_behind_does_not_hold_the_pod(start):
    process = start("sh", "-c", "exec 3<&0; cat <&3 & exit 4", stdin=subprocess.PIPE).process
    assert process.wait(60) == 4


def test_a_missing_command_is_named(start):
    ended = start("no-such-trainer").finish()
    assert (ended.code, ended.log) == (
        127,
        "error: Cannot start no-such-trainer: No such file or directory. Check the command.\n",
    )


@pytest.mark.parametrize(
    ("body", "code", "error"),
    [
        (
            "print('OSError: Connection reset by peer hf_secret'); sys.exit(1)",
            RESTART_CODE,
            "reset by peer ***",
        ),
        (f"process.run_program({list(python(RESET))})", RESTART_CODE, "Connection closed by peer"),
        ("process.run_program(['sh', '-c', 'exit 75'])", RESTART_CODE, "sh exited with code 75"),
        ("raise errors.BadInput('Connection reset by peer')", 1, "Connection reset by peer"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("os.kill(os.getppid(), 15); time.sleep(600)", 143, "stopped by SIGTERM"),
    ],
)
def test_a_step_puts_itself_under_the_launcher(tmp_path, body, code, error):
    ended = run_step(
        "probe", tmp_path, archive=zip_with_probe(body), env=RESTARTS | {"HF_TOKEN": "hf_secret"}
    )
    assert ended.code == code, ended.log
    assert error in ended.error


RANKS = """
import datetime, os, sys, time, torch, torch.distributed as dist

dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds=60))
for step in range(5):
    dist.all_reduce(torch.ones(1), group=group)
    print("step", step, flush=True)
if dist.get_rank() == 1:
    {fault}
dist.all_reduce(torch.ones(1), group=group)
"""


@pytest.mark.training
@pytest.mark.parametrize(
    ("fault", "codes", "causes"),
    [
        ("raise ValueError('row 7')", [RESTART_CODE, 1], ["Network", "Program"]),
        pytest.param("os.kill(os.getpid(), 9)", [RESTART_CODE, 1], ["Network", "HostMemory"], marks=pytest.mark.soak),
        pytest.param("os._exit(75)", [RESTART_CODE] * 2, ["Network", "Program"], marks=pytest.mark.soak),
        pytest.param("time.sleep(70)", [RESTART_CODE] * 2, ["CollectiveTimeout", "Network"], marks=pytest.mark.soak),
    ],
)  # fmt: skip
def test_two_nodes_of_gloo_ranks(start, tmp_path, llamafactory_python, fault, codes, causes):
    (script := tmp_path / "ranks.py").write_text(RANKS.format(fault=fault))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    meeting = {"PET_NNODES": "2", "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": port}
    env = RESTARTS | meeting | {"GLOO_SOCKET_IFNAME": "lo"}
    torchrun = llamafactory_python, "-m", "torch.distributed.run", script
    pods = [start(*torchrun, env=env | {"PET_NODE_RANK": rank}) for rank in "01"]
    ends = [pod.finish() for pod in pods]
    logs = "\n\n".join(end.log for end in ends)
    assert [end.code for end in ends] == codes, logs
    assert [find_fault(end.log.split("\n")).fault for end in ends] == causes, logs
