"""Stands in for a training on two nodes: its ranks step together, and save and resume.

Its argument is a folder. It meets the fault that <its node>.fault names there, and notes what it does in `events`.
"""

import json
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

STEP_SECONDS = 0.25
SAVE_EVERY = 20
WATCHDOG_SECONDS = 2  # NCCL's 10 minutes, to scale.
DEAF_SECONDS = 3  # How long a frozen rank ignores SIGTERM.

WORK, RANK = Path(sys.argv[1]), int(os.environ["PET_NODE_RANK"])
NODE, TOTAL = os.environ["NODE"], int(os.environ["TOTAL"])
step = 0
frozen = False


def note(what: str, **facts: float) -> None:
    with (WORK / "events").open("a") as file:
        print(json.dumps({"at": time.time(), "what": what, "rank": RANK, "node": NODE, **facts}), file=file)


def read(name: str) -> str:
    with suppress(FileNotFoundError):
        return (WORK / name).read_text()
    return ""


def write(name: str, value: object) -> None:
    (WORK / f"{name}.new").write_text(str(value))
    (WORK / f"{name}.new").replace(WORK / name)


def stop(*_: object) -> None:
    note("told to stop")
    if frozen:
        time.sleep(DEAF_SECONDS)
    elif RANK == 0 and step and not read("frozen"):  # A save takes every rank.
        write("checkpoint", step)
    sys.exit(143)


def meet() -> socket.socket:
    if RANK == 0:
        with socket.create_server(("127.0.0.1", 0)) as server:
            write("port", server.getsockname()[1])
            try:
                return server.accept()[0]
            finally:
                write("port", "")
    while True:
        with suppress(OSError, ValueError):
            return socket.create_connection(("127.0.0.1", int(read("port"))))
        time.sleep(0.02)


def meet_fault() -> None:
    global frozen
    if not (fault := read(f"{NODE}.fault")):
        return
    write("frozen", fault)
    note(fault)
    if fault == "GPU fault":
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    frozen = True
    if fault == "hang":
        write(f"{NODE}.fault", "")
    while True:
        time.sleep(60)


def all_reduce(peer: socket.socket) -> None:
    peer.sendall(b".")
    while True:
        with suppress(TimeoutError):
            if peer.recv(1):
                return
            raise RuntimeError("Connection closed by peer")
        if read("frozen") == "dead node":  # A hang is what the watchdog does not see.
            raise RuntimeError("Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE)")


signal.signal(signal.SIGTERM, stop)
note("start")
peer = meet()
peer.settimeout(WATCHDOG_SECONDS)
if RANK == 0:
    write("frozen", "")
all_reduce(peer)
step = int(read("checkpoint") or 0)
while step < int(read("last step")):
    began = time.time()
    meet_fault()
    time.sleep(STEP_SECONDS)
    all_reduce(peer)
    step += 1
    if RANK == 0:
        print(json.dumps({"airflow_trainer": 1, "step": step, "total": TOTAL, "loss": 1 / step}), flush=True)
        if step % SAVE_EVERY == 0:
            write("checkpoint", step)
        note("step", step=step, began=began)
