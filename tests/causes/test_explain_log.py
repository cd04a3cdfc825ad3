"""`airflow-trainer explain --log`."""

import gzip
import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from airflow_trainer_provider._cli.main import app
from airflow_trainer_provider.exceptions import InvalidInputError

LOGS = Path(__file__).with_name("logs")
EXPECTED = {
    "cuda-device-assert": ("Program", "device-side assert triggered"),
    "cuda-no-kernel-image": ("Image", "no kernel image"),
    "gated-401": ("Access", "GatedRepoError: 401"),
    "hardware-ecc": ("Hardware", "uncorrectable ECC"),
    "hardware-ecc-then-timeouts": ("Hardware", "uncorrectable ECC"),
    "network-nccl-connect": ("Network", "Connect to 192.0.2.17"),
    "ram-torchrun-sigkill": ("HostMemory", "exitcode: -9"),
    "torchrun-one-rank-raises": ("Program", "ValueError: row 4812"),
}
TRAINING = "".join(
    f'{{"airflow_trainer": 1, "step": {n}, "total": 10, "loss": 0.{n}}}\n' for n in range(1, 6)
)
TIME = "2026-12-25T19:04:42.313000Z"


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines()).encode()


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "bad bytes": lambda text: b"caf\xe9\n" + text.encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "one huge line": lambda text: b"." * 3_000_000 + b"\n" + text.encode(),
    "colour": each_line(lambda line: f"\x1b[1;31m{line}\x1b[0m"),
    "timestamps": each_line(lambda line: f"{TIME} {line}"),
    "prefix": each_line(lambda line: f"[pod/sft-node-0-0-x/node] {TIME} {line}"),
    "node's file": each_line(lambda line: f"{TIME} stderr F {line}"),
    "docker": each_line(lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr", "time": TIME})),
    "airflow's file": each_line(lambda line: json.dumps({"timestamp": TIME, "event": f"[rank 0] {line}"})),
    "airflow's page": each_line(lambda line: f'[2026-12-25, 19:04:42] INFO - [rank 0] {line}: source="task"'),
    "pod operator": each_line(
        lambda line: f"[2026-12-25, 19:04:42 UTC] {{pod_manager.py:4}} INFO - [base] {line}"
    ),
}


def run(*args, **more):
    return CliRunner().invoke(app, ["explain", *map(str, args)], catch_exceptions=False, **more)


def explained(content):
    return json.loads(run("--log", "-", "--json", input=content).stdout)


def log_of(name):
    return (LOGS / f"{name}.log").read_text()


@pytest.mark.parametrize("name", EXPECTED)
def test_each_log_gets_its_cause_and_its_line(name):
    answer = json.loads(run("--log", LOGS / f"{name}.log", "--json").stdout)
    assert list(answer) == ["cause", "error", "advice", "progress"]
    assert answer["cause"] == EXPECTED[name][0]
    assert EXPECTED[name][1] in answer["error"]
    assert answer["error"] in log_of(name)
    assert answer["advice"] in run("--log", LOGS / f"{name}.log").stdout


@pytest.mark.parametrize("way", SAVED)
def test_the_answer_is_the_same_however_the_log_was_saved(way):
    for name in ("network-nccl-connect", "torchrun-one-rank-raises", "ram-torchrun-sigkill"):
        answer = explained(SAVED[way](TRAINING + log_of(name)))
        assert answer == explained(TRAINING + log_of(name))
        assert answer["progress"] == {"points": 5, "fraction": 0.5, "not_finite": 0}


def test_an_empty_log_has_no_cause():
    nothing = {"points": 0, "fraction": None, "not_finite": 0}
    assert explained("") == {"cause": None, "error": None, "advice": None, "progress": nothing}


def test_one_pods_progress_does_not_excuse_the_error_of_the_pod_saved_before_it():
    first = each_line(lambda line: f"[pod/b/node] {line}")(log_of("hardware-ecc"))
    second = each_line(lambda line: f"[pod/a/node] {line}")(TRAINING + log_of("network-nccl-connect"))
    assert explained(first + second)["cause"] == "Hardware"
    assert "pod:      b\n" in run("--log", "-", input=first + second).stdout


def test_a_tasks_own_exception_is_not_the_cause():
    failure = {"exc_type": "JobFailedError", "exc_value": "TrainJob ml/sft failed: pod a exited with code 1."}
    last = json.dumps({"timestamp": TIME, "event": "Task failed with exception", "error_detail": [failure]})
    log = SAVED["airflow's file"](log_of("network-nccl-connect")) + last.encode()
    assert explained(log)["cause"] == "Network"
    assert explained(last)["cause"] is None


def test_wrong_arguments_are_refused(tmp_path):
    assert [run(*args).exit_code for args in ([], ["a", "--log", "b"], ["--log", "b", "--name", "c"])] == [
        2
    ] * 3
    (cut := tmp_path / "cut.gz").write_bytes(gzip.compress(TRAINING.encode())[:-9])
    for file in (tmp_path / "absent", tmp_path, cut):
        with pytest.raises(InvalidInputError, match=f"Cannot read {file}"):
            run("--log", file)
