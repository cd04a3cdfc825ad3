"""Names and label values. What these functions return is stored on clusters, so it must never change."""

import hashlib
import json
import re
import unicodedata

from airflow_trainer_provider._manifests import structure
from airflow_trainer_provider._manifests.findings import shown
from airflow_trainer_provider._objects import Object, dig, name_of
from airflow_trainer_provider.exceptions import InvalidInputError

SUFFIX_LENGTH = len("-123abc-999")
LABEL_VALUE = re.compile(r"([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?")
DNS_SUBDOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")

_DNS_LABEL = re.compile(r"[a-z]([-a-z0-9]*[a-z0-9])?")
_LABEL_LENGTH = 63
_GET_A_SERVICE = ("TrainJob", "JobSet", "PyTorchJob", "RayJob", "RayCluster")
_FIXED_LIMITS = {"PyTorchJob": 50, "RayJob": 47, "RayCluster": 53}


def owner_hash(*parts: str | int) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def label_value(text: str) -> str:
    """`text` if it is a valid label value, or else a readable part of it and a hash of the whole."""
    if LABEL_VALUE.fullmatch(text):
        return text
    readable = re.sub(r"[^A-Za-z0-9_.]+", "-", text)[:54].strip("-_.")
    return f"{readable}-{owner_hash(text)[:8]}".lstrip("-")


def job_name(
    job: Object, runtime: Object | None, *, fallback: str, owner: str, try_number: int, restarts: int = 0
) -> str:
    """`<prefix>-<owner>-<try>[r<restarts>]`. The prefix is the user's name, or else is made from `fallback`."""
    limit = longest_name(job, runtime)
    prefix = given_name(job)
    if prefix and (problem := name_problem(job["kind"], prefix, limit - SUFFIX_LENGTH)):
        raise InvalidInputError(f"{job['kind']} name {problem}")
    suffix = f"-{owner[:6]}-{try_number}" + (f"r{restarts}" if restarts else "")
    room = limit - max(SUFFIX_LENGTH, len(suffix))
    if room < 1:
        raise InvalidInputError(
            f"{job['kind']} has no room for a name, as those of its replicated jobs are too long. Shorten them."
        )
    return (prefix or slug(fallback))[:room].rstrip("-.") + suffix


def is_named_for(owner: str, name: str) -> bool:
    """Whether `job_name` made it for that owner, whatever the prefix, the try and the restart."""
    return bool(re.search(rf"-{owner[:6]}-\d+(r\d+)?$", name))


def given_name(job: Object) -> str:
    return name_of(job) or dig(job, "metadata", "generateName", default="").rstrip("-.")


def name_problem(kind: str, name: str, most: int) -> str | None:
    if len(name) > most:
        return f"{shown(name)} has {len(name)} characters and may have at most {most}. Shorten it."
    if not (_DNS_LABEL if kind in _GET_A_SERVICE else DNS_SUBDOMAIN).fullmatch(name):
        return (
            f"{shown(name)} is not valid. Use lower-case letters, digits and inner hyphens, "
            f"starting with a letter: {shown(slug(name))}."
        )
    return None


def slug(text: str) -> str:
    plain = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    words = re.sub(r"[^a-z0-9]+", "-", plain.lower()).strip("-")
    return words if words[:1].isalpha() else f"job-{words}".rstrip("-")


def longest_name(job: Object, runtime: Object | None) -> int:
    """How long the job's name may be, so that the names of its pods are still valid."""
    kind, spec = job["kind"], job.get("spec", {})
    if kind in _FIXED_LIMITS:
        return _FIXED_LIMITS[kind]
    if kind == "Job":
        indexed = spec.get("completionMode") == "Indexed"
        return _LABEL_LENGTH - (len(f"-{_pods(spec) - 1}") if indexed else 0)
    jobs = spec["replicatedJobs"] if kind == "JobSet" else structure.replicated_jobs(runtime)

    def pod_suffix(item: Object) -> str:
        nodes = structure.num_nodes(job, runtime) if kind == "TrainJob" and structure.trains(item) else 1
        pods = max(nodes, _pods(dig(item, "template", "spec", default={})))
        return f"-{item['name']}-{max(item.get('replicas', 1) - 1, 0)}-{pods - 1}-xxxxx"

    return _LABEL_LENGTH - max(len(pod_suffix(item)) for item in jobs or [{"name": structure.NODE}])


def _pods(job_spec: Object) -> int:
    return max(job_spec.get("completions", 1), job_spec.get("parallelism", 1), 1)
