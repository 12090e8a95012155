"""What a CUDA graph is to a GPU: a step's calls, recorded once and replayed with their buffers."""

import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numba.extending import is_jitted
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from workers.kernels.cpu import native
from workers.kernels.cpu.jit import Array

_Call = Callable[[], object]
_ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty)


class _Thread(threading.local):
    calls: list[_Call | Array] | None = None


_thread = _Thread()


def launch(function: Callable[..., object], *arguments: object) -> None:
    """All that reads or writes a tensor's values must be a torch operation, or go through here."""
    if _thread.calls is None:
        function(*arguments)
    elif is_jitted(function):
        _thread.calls.append(native.encode(function, arguments))
    else:
        _thread.calls.append(partial(function, *arguments))


def capture(work: Callable[[], None]) -> Callable[[], None]:
    """No kernel runs until the first replay."""
    with _Recorder() as recorder:
        _thread.calls = recorder.calls
        try:
            work()
        finally:
            _thread.calls = None
    calls: list[Any] = []
    for is_python, run in itertools.groupby(recorder.calls, callable):
        some: list[Any] = list(run)
        calls += some if is_python else [native.join(some)]

    def replay(_buffers: object = recorder.unused) -> None:
        for call in calls:
            call()

    return replay


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call | Array] = []
        # By size. Kernels know buffers only by address, so the tape must keep these.
        self.unused = defaultdict[int, list[Tensor]](list)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **kwargs or {})
        result = call()
        if func.overloadpacket in _ALLOCATIONS:
            return self._reuse(result) if result.numel() else result
        if func._schema.is_mutable:
            self.calls.append(call)
        elif not _is_view(_tensors(result)[0], args[0]):
            self.calls.append(partial(_redo, call, _tensors(result)))
        return result

    def _reuse(self, new: Tensor) -> Tensor:
        """Each layer takes the buffers of the one before, which are still in the CPU's caches."""
        unused = self.unused[new.nbytes]
        memory = unused.pop() if unused else new.view(-1).view(torch.uint8)
        lent: Array = memory.numpy()
        weakref.finalize(lent, unused.append, memory)
        return torch.frombuffer(lent, dtype=new.dtype).view(new.shape)


def _tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _is_view(tensor: Tensor, source: object) -> bool:
    memory = tensor.untyped_storage().data_ptr()
    return isinstance(source, Tensor) and source.untyped_storage().data_ptr() == memory


def _redo(call: _Call, outputs: list[Tensor]) -> None:
    for output, value in zip(outputs, _tensors(call()), strict=True):
        output.copy_(value)
