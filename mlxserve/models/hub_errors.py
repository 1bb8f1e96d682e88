"""What to do when the Hugging Face hub says no: wait and ask again, or explain."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

import httpx2
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, OfflineModeIsEnabled

from mlxserve.errors import MlxserveError, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_BEFORE_RETRIES = (1, 4, 15, 60)
_LONGEST_WAIT = 300


def ask_hub(model: str, question: Callable[[], T]) -> T:
    """The hub's client waits out a rate limit on only some of its requests, so `question` may run again."""
    waits = iter(_SECONDS_BEFORE_RETRIES)
    while True:
        try:
            return question()
        except MlxserveError:
            raise
        except Exception as error:  # the hub's client lets its HTTP library's errors through
            refusal = _refusal_in(error)
            if not refusal or refusal.response.status_code != 429 or (seconds := next(waits, None)) is None:
                raise MlxserveError(f"{model} cannot be downloaded: {_cause(model, error)}.") from error
            if (stated := refusal.response.headers.get("Retry-After", "")).isdecimal():
                seconds = min(int(stated), _LONGEST_WAIT)
        log.warning("The hub has had too many requests. Trying again in %d s.", seconds)
        time.sleep(seconds)


def _refusal_in(error: BaseException) -> HfHubHTTPError | None:
    return next((each for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError)), None)


def _cause(model: str, error: BaseException) -> str:
    for failure in (error, error.__cause__):
        if isinstance(failure, OfflineModeIsEnabled):
            return "the Hugging Face hub cannot be reached, since HF_HUB_OFFLINE is set"
        if isinstance(failure, httpx2.TransportError):
            return f"the Hugging Face hub cannot be reached ({first_line(failure)})"
    refusal = _refusal_in(error)
    if isinstance(refusal, GatedRepoError):
        return f"it is gated. Ask for access at https://huggingface.co/{model}, and then run `hf auth login`"
    if refusal and refusal.response.status_code in (401, 403, 404):
        return "it is not a folder, and on the hub it does not exist or needs `hf auth login`"
    if refusal and refusal.response.status_code == 429:
        return "the hub has had too many requests. Try again later, or after `hf auth login`"
    return first_line(error).removesuffix(".")
