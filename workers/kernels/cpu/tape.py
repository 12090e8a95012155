"""What a CUDA graph is to a GPU: a step's calls, recorded once and replayed with their buffers.

Weights push Python out of the CPU's caches, so preparing the calls costs a fifth of a small step.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_Call = Callable[[], object]
_ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.empty_like)


class _Thread(threading.local):
    calls: list[_Call] | None = None


_thread = _Thread()


def launch(function: Callable[..., object], *arguments: object) -> None:
    """All that reads or writes a tensor's values must be a torch operation, or go through here."""
    if _thread.calls is None:
        function(*arguments)
    else:
        _thread.calls.append(partial(function, *arguments))


def capture(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """No kernel runs until the first replay."""
    with _Recorder() as recorder:
        _thread.calls = recorder.calls
        try:
            result = work()
        finally:
            _thread.calls = None

    def replay() -> Tensor:
        for call in recorder.calls:
            call()
        return result

    return replay


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._buffers: list[Tensor] = []  # Kernels may know them only by address.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **kwargs or {})
        result = call()
        if func.overloadpacket in _ALLOCATIONS:
            self._buffers.append(result)
        elif func._schema.is_mutable:
            self.calls.append(call)
        elif not _is_view(_tensors(result)[0], args[0]):
            self.calls.append(partial(_redo, call, _tensors(result)))
        return result


def _tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _is_view(tensor: Tensor, source: object) -> bool:
    memory = tensor.untyped_storage().data_ptr()
    return isinstance(source, Tensor) and source.untyped_storage().data_ptr() == memory


def _redo(call: _Call, outputs: list[Tensor]) -> None:
    for output, value in zip(outputs, _tensors(call()), strict=True):
        output.copy_(value)
