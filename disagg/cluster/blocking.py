"""Runs calls that may never return. Most of Ray's calls block while its head is away."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


async def in_thread(
    function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Unlike `asyncio.to_thread`, a stuck call holds up neither other calls nor the exit."""
    outcome = Future[_Result]()
    # Once it is running it cannot be cancelled, so a call that ends late can still set its result.
    outcome.set_running_or_notify_cancel()

    def call() -> None:
        try:
            outcome.set_result(function(*args, **kwargs))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(outcome)
