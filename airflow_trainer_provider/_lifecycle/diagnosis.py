"""What to do about each way for training to die."""

import re

from airflow_trainer_provider._steps import signs
from airflow_trainer_provider._steps.faults import Fault, Finding, find_fault

_TAIL_LIMIT = 256 * 1024

_ADVICE = {
    Fault.GPU_MEMORY: "The accelerator ran out of memory. Lower the micro-batch size or the sequence length, "
    "turn on activation checkpointing, or split the model over more devices.",
    Fault.HOST_MEMORY: "A process was killed or refused memory (RAM, not the GPU's). Raise memory in "
    "resources_per_node, or use fewer data loader workers.",
    Fault.SHARED_MEMORY: "/dev/shm is full; a container gets only 64 MB by default. Mount an emptyDir with "
    "medium: Memory there, or use fewer data loader workers.",
    Fault.DISK_FULL: "A disk is full. Free or enlarge the volume, keep fewer checkpoints, and check that "
    "caches such as HF_HOME are on it and not in the container.",
    Fault.HARDWARE: "An accelerator has a hardware fault. Run the job on another node, and have this one "
    "checked and its devices reset.",
    Fault.NETWORK: "The ranks lost or never reached each other. If no other rank's log has an earlier error, "
    "check NetworkPolicies and the network between the nodes with NCCL_DEBUG=INFO.",
    Fault.COLLECTIVE_TIMEOUT: "A collective timed out: a rank hung, died or fell far behind. If no other "
    "rank's log has an earlier error, check the network between the nodes with NCCL_DEBUG=INFO.",
    Fault.ACCESS: "The job was refused access. Check its token or keys and what they may read, accept a gated "
    "model's terms, and for a file check its owner and the volume's mode.",
    Fault.IMAGE: "The image does not suit the node or the program. Use one that is built for this "
    "accelerator, driver and processor, with libraries that match each other.",
    Fault.PROGRAM: "The program failed, and a restart would not help. Fix its code, data or settings.",
}
_CLOSER_ADVICE: dict[tuple[str, ...], str] = {
    signs.MISSING: "A package or a program is missing or of the wrong version. Add it to the image or to "
    "requirements.",
    signs.UNREACHABLE: "The pod cannot reach a server outside the job. Check the address, the proxy, the "
    "certificate and the cluster's egress rules, or put the files on a volume first.",
    signs.BROKEN_DOWNLOAD: "A transfer from a server outside the job broke off. Run it again, or put the files "
    "on a volume first.",
    signs.CRASH: "A process crashed in native code, most often from a bug. On a GPU, CUDA_LAUNCH_BLOCKING=1 "
    "shows where. If it happens on one node only, have that node checked.",
}


def advise(finding: Finding) -> str:
    return _CLOSER_ADVICE.get(finding.sign) or _ADVICE[finding.fault]


def without_advice(message: str) -> str:
    """For one that was written from less of the log."""
    for advice in (*_ADVICE.values(), *_CLOSER_ADVICE.values()):
        message = message.replace(f" {advice}", "")
    return re.sub(r' See the log of container "[^"]*"\.$', "", message)


def diagnose(log_tail: str) -> str | None:
    """The cause and its fix, if so short a piece of the log can be trusted to show them."""
    finding = find_fault(log_tail[-_TAIL_LIMIT:].split("\n"))
    return advise(finding) if finding and finding.fault is not Fault.PROGRAM else None
