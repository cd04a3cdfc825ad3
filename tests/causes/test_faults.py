"""The classifier, on model-written lines that are spelt as the tools spell them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_trainer_provider._lifecycle.diagnosis import advise
from airflow_trainer_provider._steps.faults import LINE_LIMIT, PASSING, Fault, find_fault

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
BUG = "ValueError: row 7 is too long"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
RESET = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:41"
TIMEOUT = "[rank0]:[E302 04:11:52.101 ProcessGroupNCCL.cpp:632] [Rank 0] Watchdog caught collective operation timeout"
NCCL = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:268, unhandled {} error, NCCL version 2.21.5"
DURING = "During handling of the above exception, another exception occurred:"
BECAUSE = "The above exception was the direct cause of the following exception:"

RAISED = {
    "GpuMemory": [
        OOM,
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 1.00 GiB",
        "RuntimeError: NPU out of memory. Tried to allocate 1.00 GiB (NPU 0; 60.97 GiB total capacity)",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "ValueError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8589934592 bytes.",
        f"{NCCL.format('cuda')}\nLast error:\nCuda failure 2 'out of memory'",
    ],
    "HostMemory": [
        "MemoryError",
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 74.5 GiB for an array",
        "RuntimeError: DataLoader worker (pid 81) is killed by signal: Killed.",
        "RuntimeError: [enforce fail at alloc_cpu.cpp:117] err == 0. DefaultCPUAllocator: can't allocate memory",
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
    ],
    "SharedMemory": [
        "RuntimeError: DataLoader worker (pid 81) is killed by signal: Bus error.",
        f"{NCCL.format('system')}\nLast error:\nError while creating shared memory segment /dev/shm/nccl-a (size 9)",
    ],
    "DiskFull": [
        "OSError: [Errno 122] Disk quota exceeded",
        "RuntimeError: [enforce fail at inline_container.cc:603] . unexpected pos 704 vs 598",
        "safetensors_rust.SafetensorError: Error while serializing: IoError(Os { code: 28, kind: StorageFull })",
    ],
    "Hardware": [
        ECC,
        "torch.AcceleratorError: CUDA error: uncorrectable NVLink error detected during the execution",
        "RuntimeError: cuda runtime error (39) : uncorrectable ECC error encountered at THCGeneral.cpp:50",
        "torch.AcceleratorError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error",
        "RuntimeError: HIP error: uncorrectable ECC error encountered",
        "RuntimeError: NPUStream.cpp:435 NPU function error: HBM MULTI BIT ECC ERROR.",
        "RuntimeError: NPU function error: aclrtSynchronizeDevice, error code is 507053",
        "pynvml.NVMLError_GpuIsLost: GPU is lost",
        f"{NCCL.format('cuda')}\nLast error:\nCuda failure 214 'uncorrectable ECC error encountered'",
    ],
    "Network": [
        RESET,
        "torch.distributed.DistNetworkError: The client socket has timed out after 900000ms while trying to connect",
        "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 1/2 clients joined.",
        "torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError",
        "RuntimeError: Gloo connectFullMesh failed with [pair.cc:144] no error",
        NCCL.format("system"),
        "RuntimeError: OPS function error: HcclAllreduce, error code is 6\nEI0006: [PID: 1] Getting socket times out.",
        "requests.exceptions.ChunkedEncodingError: ('Connection broken: IncompleteRead(5 bytes read)')",
        "huggingface_hub.errors.HfHubHTTPError: 503 Server Error: Service Unavailable for url: https://hub.example",
    ],
    "CollectiveTimeout": [
        "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 1800000ms for recv operation",
        "RuntimeError: ACL stream synchronize failed.\nEI0002: The wait execution of the Notify register times out.",
    ],
    "Access": [
        "botocore.exceptions.ClientError: An error occurred (403) when calling the HeadObject operation: Forbidden",
        "botocore.exceptions.NoCredentialsError: Unable to locate credentials",
        "PermissionError: [Errno 13] Permission denied: '/.cache'",
        "OSError: We couldn't connect to 'https://hub.example' to load the files",
        "requests.exceptions.ConnectionError: HTTPSConnectionPool(host='hub.example', port=443): Max retries exceeded "
        "(Caused by NewConnectionError('Failed to establish a new connection: [Errno 101] Network is unreachable'))",
    ],
    "Image": [
        "RuntimeError: The NVIDIA driver on your system is too old (found version 11040).",
        "RuntimeError: HIP error: invalid device function",
        "ImportError: flash_attn_2_cuda.so: undefined symbol: _ZN3c105ErrorC2E",
        "ModuleNotFoundError: No module named 'peft'",
        "AssertionError: Torch not compiled with CUDA enabled",
    ],
    "Program": [
        BUG,
        "StopIteration",
        "RuntimeError: CUDA error: an illegal memory access was encountered",
        "torch.distributed.DistNetworkError: The server socket has failed to listen. port: 29500, name: EADDRINUSE",
        f"{NCCL.format('system')}\nLast error:\nDuplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000",
        "ValueError: cannot parse 'CUDA error: uncorrectable ECC error encountered'",
        "KeyError: 'Connection reset by peer'",
        "RuntimeError: the ECC curve is not supported",
    ],
}


def raised(error, rank=None):
    lines = ["Traceback (most recent call last):", '  File "fit.py", line 8, in <module>', "    fit()"]
    prefix = "" if rank is None else f"[rank{rank}]: "
    return "\n".join(prefix + line for line in [*lines, *error.split("\n")])


def steps(first, last):
    return "\n".join(f"step {number} loss 0.5" for number in range(first, last + 1))


def summary(code, rank):
    return "\n".join(
        [
            f"E1225 19:04:42.5 76 api.py:984] failed (exitcode: {code}) local_rank: {rank} (pid: 84) of binary: python",
            raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "),
            f"Root Cause (first observed failure):\n[0]:\n  rank      : {rank} (local_rank: {rank})",
            f"  exitcode  : {code} (pid: 84)",
        ]
    )


def found(*parts):
    return find_fault("\n".join(parts).split("\n"))


def cause(*parts):
    return (finding := found(*parts)) and finding.fault


@pytest.mark.parametrize(("fault", "error"), [(fault, each) for fault in RAISED for each in RAISED[fault]])
def test_an_exception_is_named_alone_and_among_its_consequences(fault, error):
    assert cause(steps(1, 5), raised(error)) == fault
    finding = found(steps(1, 5), raised(error, 3), summary(1, 3))
    assert (finding.fault, finding.rank) == (fault, 3)
    assert finding.line in error
    if fault not in PASSING:
        assert cause(raised(RESET, 0), raised(error, 3), TIMEOUT, raised(RESET, 1), summary(1, 0)) == fault
    assert cause(raised(error), steps(1, 5)) is None


@pytest.mark.parametrize(
    ("log", "fault"),
    [
        (TIMEOUT, "CollectiveTimeout"),
        ("terminate called after throwing an instance of 'std::bad_alloc'\n  what():  std::bad_alloc", "HostMemory"),
        ("run.sh: line 3:    41 Killed                  python fit.py", "HostMemory"),
        ("[2026-01-01 00:00:00,1] [ERROR] [launch.py:325] ['python'] exits with return code = -9", "HostMemory"),
        ("[81.2] NVRM: Xid (PCI:0000:9b:00): 79, pid=1, GPU has fallen off the bus.", "Hardware"),
        ("Unable to determine the device handle for GPU0000:9B:00.0: Unknown Error", "Hardware"),
        ("HW Exception by GPU node-2 (Agent handle: 0x1b0) reason :ECC", "Hardware"),
        ("HW Exception by GPU node-2 (Agent handle: 0x1b0) reason :GPU Hang", "Program"),
        ("n1:7:9 [7] net_ib.cc:1984 NCCL WARN NET/IB: Got completion from peer 10.0.0.2<43> with status=12", "Network"),
        ("exec /usr/bin/python: exec format error", "Image"),
        ("bash: line 1: torchrun: command not found", "Image"),
        ("fit.py: error: unrecognized arguments: --lr", "Program"),
        (f" 40%|████      | 4/10 [00:04<00:06,  1.0it/s]{raised(ECC, 1)}", "Hardware"),
        (f"\x1b[36m(Worker pid=84)\x1b[0m {OOM}", "GpuMemory"),
        (f"[default3]:[rank3]: {ECC}", "Hardware"),
        (summary(-9, 1).partition("ChildFailedError")[2], "HostMemory"),
        (f"{summary(1, 1)}\n  traceback : " + raised(ECC).replace("\n", "\n  "), "Hardware"),
        (summary(-7, 1), "SharedMemory"),
        (summary(-11, 1), "Program"),
    ],
)  # fmt: skip
def test_a_death_without_a_traceback_is_named(log, fault):
    assert cause(steps(1, 5), log) == fault


@pytest.mark.parametrize(
    ("printed", "fault"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB", "GpuMemory"),
        ("CUDA error: uncorrectable ECC error encountered", "Hardware"),
        ("[Errno 28] No space left on device", "DiskFull"),
        ("PytorchStreamWriter failed writing file data/3: file write failed", "DiskFull"),
        ("DataLoader worker (pid 41) is killed by signal: Killed.", "HostMemory"),
    ],
)
def test_an_exception_that_is_only_printed_is_named_unless_training_goes_on(printed, fault):
    assert cause(steps(1, 5), printed) == fault
    assert found(steps(1, 5), printed, steps(6, 20)) is None


HARMLESS = [
    "sample 3: what does 'CUDA error: uncorrectable ECC error encountered' mean?",
    "the driver said ERROR CUDA error: uncorrectable ECC error encountered",
    '{"text": "RuntimeError: CUDA error: uncorrectable ECC error encountered"}',
    "| N/A  Volatile Uncorr. ECC | 0 |",
    "NVRM: Xid (PCI:0000:9b:00): 63, pid=1, Row Remapper: New row marked for remapping",
    "NVRM: Xid (PCI:0000:9b:00): 31, pid=1, Ch 00000008, MMU Fault",
    "[W1225 19:06:22.3 socket.cpp:207] [c10d] The hostname of the client socket cannot be retrieved. err=-3",
    "[W1225 19:06:22.3 TCPStore.cpp:125] [c10d] recvValue failed: Connection reset by peer",
    "n1:7:9 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file",
    "n1:7:9 [0] misc/socket.cc:50 NCCL WARN socketStartConnect: Connect to 10.0.0.2<43> failed, retrying",
    "WARNING: CUDA out of memory, so the batch is halved",
    "ERROR: ld.so: object 'libtcmalloc.so' cannot be preloaded (cannot open shared object file): ignored.",
    f"{raised('requests.exceptions.ReadTimeout: Read timed out.')}\nRetrying in 1s [Retry 1/5].",
    f"Exception ignored in: <function Loader.__del__>\n{raised(RESET)}",
    f"stack| {ECC}",
    f"{raised(ECC)}\n{steps(6, 9)}",
    f"{raised(RESET, 1)}\n{summary(-9, 1)}\n{steps(6, 9)}",
    raised("torch.distributed.elastic.multiprocessing.api.SignalException: Process 7 got signal: 15"),
]


@pytest.mark.parametrize("noise", HARMLESS)
def test_what_is_harmless_or_past_is_no_fault_and_hides_none(noise):
    assert cause(steps(1, 5), noise) is None
    assert found(noise, raised(BUG)).line == BUG
    assert cause(noise, summary(1, 0)) == "Program"
    assert cause(noise, raised(RESET, 0), summary(1, 0)) == "Network"


@pytest.mark.parametrize(
    ("parts", "line"),
    [
        ([ECC, raised(BUG)], BUG),
        ([raised(OOM), steps(1, 1), raised(BUG)], BUG),
        ([raised(BUG, 1), steps(5, 5), steps(5, 5), steps(5, 5), raised(RESET, 0)], BUG),
        ([raised(BUG), "", DURING, "", raised(RESET)], BUG),
        ([raised(ECC), "", DURING, "", raised(BUG)], ECC),
        ([raised(RESET), "", BECAUSE, "", raised("RuntimeError: training failed")], RESET),
        ([raised("KeyError: 'a'"), "", BECAUSE, "", raised(BUG)], BUG),
        ([raised(f"ValueError: Caught ValueError in DataLoader worker process 0.\nOriginal {raised(BUG)}")], BUG),
        ([raised(RESET, 0), summary(-9, 1)], "exitcode: -9"),
        ([raised(RESET, 0), summary(1, 1)], "exitcode: 1"),
        ([raised(RESET), summary(3, 1)], "exitcode: 3"),
        ([raised(RESET), "W1225 api.py:1] Received 15 death signal, shutting down workers", raised(BUG)], RESET),
        ([raised(BUG), "[W1225 socket.cpp:1] [c10d] Failed to connect, retrying", raised(RESET)], BUG),
        ([raised(RESET, 1), TIMEOUT], "Watchdog"),
        ([raised(RAISED["Hardware"][3], 0), raised(BUG, 1)], BUG),
        (["NVRM: Xid (PCI:0000:9b:00): 48", raised("RuntimeError: CUDA error: unspecified launch failure")], "Xid"),
    ],
)  # fmt: skip
def test_the_cause_is_chosen_over_what_came_with_it(parts, line):
    assert line in found(*parts).line


def test_a_long_line_is_cut_around_what_matters():
    line = found(raised(f"RuntimeError: {'frame ' * 200}CUDA out of memory")).line
    assert line.endswith("CUDA out of memory")
    assert len(line) <= LINE_LIMIT


@given(
    st.lists(
        st.one_of(st.text(), st.sampled_from([*HARMLESS, DURING, raised(BUG), summary(-9, 1), "Last error:"]))
    )
)
def test_any_text_gets_an_answer_with_advice(parts):
    finding = found(*parts)
    assert finding is None or (finding.fault in set(Fault) and advise(finding))
