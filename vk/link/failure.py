"""Why there is no link."""

from enum import StrEnum


class Failure(StrEnum):
    UNREACHABLE = "Unreachable"
    FORBIDDEN = "Forbidden"  # The API server answered 401 or 403.
    NO_GATEWAY = "NoGateway"  # It answered 404 or 503, or its own hop to the gateway failed.
    WRONG_KEYS = "WrongKeys"
    SILENT = "Silent"


class LinkError(Exception):
    """A dial or a link failed. The message is a sentence for the operator."""

    def __init__(self, failure: Failure, message: str) -> None:
        super().__init__(message)
        self.failure = failure


def wrong_keys() -> LinkError:
    return LinkError(Failure.WRONG_KEYS, "the two ends hold keys that do not belong together.")


def cause(error: BaseException) -> str:
    """Describe the error in a few words for a message, even if it has no text."""
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return str(error) or type(error).__name__
