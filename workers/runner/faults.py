"""Logs an error that one request caused. That request fails, and the worker goes on."""

import logging
import traceback

log = logging.getLogger(__name__)


def log_fault(subject: str, error: BaseException) -> None:
    """The error's own message is left out, since it might quote a prompt or an answer."""
    place = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s: %s was raised at\n%s", subject, type(error).__name__, place.rstrip())
