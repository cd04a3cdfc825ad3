"""How a step fails. The first line of a message says what happened, where, and what to do."""

import importlib
import shutil
from types import ModuleType

_TOOLS_IMAGE = "Install it, or run this step in the tools image (docker/tools.Dockerfile)."


class StepError(Exception):
    """A fault that another try may not meet."""


class BadInput(StepError):
    """The request is wrong, so trying it again cannot help."""


class NotThere(BadInput):
    """A place was reached, with the right to look, and holds nothing."""


class NoRoom(BadInput):
    """A disk or a quota is full, and will be on the next try."""


class AlreadyTraining(StepError):
    """The job gives its accelerators back. Its task knows this by the message's first words, and waits."""

    START = "Another job is training with the same data and settings"

    def __init__(self, holder: str, folder: object) -> None:
        super().__init__(
            f"{self.START}: {holder} holds {folder}. Once it has ended, its result will be reused."
        )


class TakenOver(StepError):
    def __init__(self, folder: object) -> None:
        super().__init__(
            f"Another job took {folder} over, as this one had been replaced or had fallen silent. "
            "If no job has replaced it, try again."
        )


class NotMadeYet(Exception):
    """A step that was only to look for its output has not found it."""


class Terminated(BaseException):
    """The pod was told to stop. Not an Exception, so that no library takes it for an error to retry."""


def need_module(name: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        missing = (error.name or name).partition(".")[0]
        raise BadInput(f"{purpose} needs the Python package {missing}. {_TOOLS_IMAGE}") from None


def need_program(name: str, purpose: str) -> None:
    if shutil.which(name) is None:
        raise BadInput(f"{purpose} needs the program {name}. {_TOOLS_IMAGE}")
