"""Errors whose first line says what happened, where, and what to do."""

__all__ = ["InvalidInputError", "JobFailedError", "TrainerError"]


class TrainerError(Exception):
    """Base of this package's errors. The message is written for the user."""


class InvalidInputError(TrainerError):
    """The request is wrong, so trying it again cannot help."""


class JobFailedError(TrainerError):
    """A job failed, or was given up on. The fields are for routing an alert, and are None where unknown.

    :param reason: What became of the job, such as "Stalled" or "NodeLost".
    :param cause: The kind of fault behind that, such as "Hardware" or "Program".
    :param job: The job's name.
    :param node: The node of the pod that failed first. `rank` and `exit_code` are that failure's too.
    """

    def __init__(
        self,
        *args: object,
        reason: str | None = None,
        cause: str | None = None,
        job: str | None = None,
        node: str | None = None,
        rank: int | None = None,
        exit_code: int | None = None,
    ) -> None:
        super().__init__(*args)
        self.reason = reason
        self.cause = cause
        self.job = job
        self.node = node
        self.rank = rank
        self.exit_code = exit_code
