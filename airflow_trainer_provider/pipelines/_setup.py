"""Where a step runs, and with which training options, once their templates are rendered."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_trainer_provider._manifests.arguments import PENDING, read
from airflow_trainer_provider._manifests.findings import shown, suggestion
from airflow_trainer_provider._manifests.options import parse_options, queues_in
from airflow_trainer_provider._manifests.site import HARDWARE, Site, count_accelerators, gpu_bytes, place
from airflow_trainer_provider._objects import Object
from airflow_trainer_provider._steps.credentials import VARIABLES
from airflow_trainer_provider._steps.engines.base import Engine
from airflow_trainer_provider._steps.errors import BadInput
from airflow_trainer_provider._steps.step import Holds, option
from airflow_trainer_provider.exceptions import InvalidInputError
from airflow_trainer_provider.pipelines._checking import See, seen
from airflow_trainer_provider.pipelines._training import with_interval_as_text

MOST_ACCELERATORS = 1024


def _check_keys(secret_keys: Mapping[str, str]) -> None:
    for name in secret_keys.keys() - set(VARIABLES):
        raise BadInput(f"no step reads {shown(name)}. {suggestion(name, VARIABLES)}")


@dataclass(frozen=True, kw_only=True)
class Setup:
    pvc: str = option(about="The claim that holds models, data and checkpoints.")
    image: str = option(about="The image that holds the engine.")
    site: Site = option()
    resources: dict[str, Any] = option({})  # Over those of the site.
    num_nodes: int = option(1, "More than one needs a ReadWriteMany PVC.", ge=1)
    secret: str = option("", "The name of the Secret with the credentials for these addresses.")
    secret_keys: dict[str, str] = option({}, 'Its own key names, as {"GIT_TOKEN": "key"}.', check=_check_keys)
    force: bool = option(False, "Do every step again, though nothing changed.")
    accelerator_queue: Any = option("")  # For a step that moves to accelerators, if not the site's.
    knows_devices: bool = True  # The hardware and the number of processes are not pending.

    @property
    def accelerators(self) -> int:
        return count_accelerators(self.site)

    @property
    def processes(self) -> int:
        return self.accelerators or 1

    @property
    def device(self) -> str:
        return HARDWARE[self.site.hardware].device

    @property
    def gpu_memory(self) -> int | None:
        return gpu_bytes(self.site)

    def holding(self, holds: Holds) -> Holds:
        """What a step that needs that holds here."""
        return "no accelerator" if holds == "one accelerator" and not self.accelerators else holds

    def secret_env(self, variables: tuple[str, ...]) -> Object:
        """A key that the user has named must exist. A variable that the site sets is left to it."""
        keys, taken = self.secret_keys, {*self.site.env, *(self.site.secret_env or ())}
        return {
            name: {"name": self.secret, "key": keys.get(name, name), "optional": name not in keys}
            for name in variables
            if self.secret and name not in taken
        }


def read_setup(given: Mapping[str, Any], see: See) -> Setup:
    site = seen(given["site"], see)
    values = seen({name: value for name, value in given.items() if name != "site"}, see)
    setup = Setup(
        **read(
            Setup, values | {"site": {name: value for name, value in site.items() if value is not PENDING}}
        ),
        knows_devices=PENDING
        not in (site["hardware"], site["accelerators_per_node"], values.get("num_nodes")),
    )
    if setup.secret_keys and not values.get("secret"):
        raise InvalidInputError("Invalid argument: secret_keys is set and secret is not. Name the Secret.")
    gpu_bytes(setup.site)
    queues_in(setup.site.queue_name)
    if setup.knows_devices:
        if setup.accelerators > MOST_ACCELERATORS:
            raise InvalidInputError(
                f"Invalid argument: accelerators_per_node is {setup.accelerators}. Use at most {MOST_ACCELERATORS}."
            )
        parse_options(place(setup.site, "all nodes", "image", resources=setup.resources))
    return setup


def read_training(engine: Engine, training: Any, see: See, setup: Setup | None = None) -> Object:
    """With `setup`, the options must also fit its devices."""
    if not isinstance(training, Mapping):
        if (training := see(training)) is PENDING:
            return {}
        if not isinstance(training or {}, Mapping):
            raise InvalidInputError('Invalid argument: training: must be a dict, such as {"epochs": 2}.')
        given = dict(engine.options.spelt(with_interval_as_text(training or {})))
    else:
        given = seen(engine.options.spelt(with_interval_as_text(training)), see)
    options = read(engine.options, given)
    pending = {name for name, value in given.items() if value is PENDING} - {"chat_template"}
    if setup and setup.knows_devices and not pending:
        try:
            engine.options(**options).check(setup.device, setup.num_nodes * setup.processes)
        except BadInput as error:
            raise InvalidInputError(f"Invalid argument: {error}") from None
    return options


def check_hardware(engine: Engine, setup: Setup) -> None:
    if setup.knows_devices and setup.device not in engine.devices:
        raise InvalidInputError(
            f'The {engine.name} engine does not run on "{setup.site.hardware}". Choose another engine, or '
            f"set hardware to one of {', '.join(hardware_for(engine))}."
        )


def hardware_for(engine: Engine) -> list[str]:
    return [name for name, hardware in HARDWARE.items() if hardware.device in engine.devices]
