"""Streams, events and graphs as CUDA defines them, over CPU tensors.

On a thread with a stream, an operation is only written down, and its result holds zeros. It runs
later, on another thread, reading whatever its inputs hold by then. So a missing fence, a reused
buffer and an early read all give wrong answers, as they can on a GPU. What would make the host wait
for a GPU raises. A graph is a list of such operations, so it too keeps only tensors and constants.
"""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_WAITING = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "nonzero_numpy", "equal"}
_WAITING |= {"_unique2", "unique_dim", "masked_select", "bincount"}
_thread = threading.local()


def current_stream():
    return getattr(_thread, "stream", None)


def set_stream(stream):
    _thread.stream = stream
    _Deferring().__enter__()


def launch(work):
    if stream := current_stream():
        stream.append(work)
    else:
        work()


def launch_returning(function, *arguments, dry_run_with=None, **options):
    """Defer a function. It is first called on `dry_run_with`, to learn the result's shape."""
    with _disable_current_modes():
        results = function(*dry_run_with or arguments, **options)
        inputs = {t.untyped_storage().data_ptr() for t in _tensors(arguments) if t.numel()}
        fresh = _tensors([results])
        if any(t.untyped_storage().data_ptr() in inputs for t in fresh):
            return results  # a view
        for tensor in fresh:
            tensor.zero_()

    def work():
        for tensor, value in zip(fresh, _tensors([function(*arguments, **options)]), strict=True):
            tensor.copy_(value)

    launch(work)
    return results


def _tensors(values):
    nested = (v if isinstance(v, list | tuple) else [v] for v in values)
    return [t for each in nested for t in each if isinstance(t, torch.Tensor)]


class _Deferring(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name, options = operation.overloadpacket.__name__, options or {}
        indices = _tensors(arguments[1:2]) if name in ("index", "index_put_") else []
        assert name not in _WAITING and all(t.dtype != torch.bool for t in indices), name
        if "empty" in name:
            return operation(*arguments, **options).zero_()
        if operation._schema.is_mutable:
            launch(lambda: operation(*arguments, **options))
            return arguments[0]
        return launch_returning(operation, *arguments, **options)


class Stream:
    def __init__(self, late_s):
        self.on_flush = lambda: None
        self._tape, self._lock = [], threading.Lock()
        self.ready = threading.Event()  # A test clears it to stall the stream.
        self.ready.set()
        self.late_s = late_s
        self._thread = ThreadPoolExecutor(1, "stream")
        self._error = None

    def append(self, work):
        with self._lock:
            self._tape.append(work)

    def flush(self):
        self.on_flush()
        with self._lock:
            tape, self._tape = self._tape, []
            return self._thread.submit(self._play, tape)

    @torch.inference_mode()
    def _play(self, tape):
        threading.Event().wait(self.late_s)
        self.ready.wait()
        try:
            for work in tape if self._error is None else ():
                work()
        except Exception as error:
            self._error = error
        if self._error:
            raise self._error


class Event:
    def __init__(self, blocking=False):
        self._reached = None

    def record(self):
        self._reached = current_stream().flush()

    def wait(self):
        launch(self._reached.result)

    def synchronize(self):
        assert current_stream() is None, "a launching thread waited for the device"
        self._reached.result()


class Graph:
    def __init__(self):
        self._tape = []
        self.append = self._tape.append

    def flush(self):
        """Nothing runs while it is being captured."""

    def replay(self):
        for work in self._tape:
            launch(work)


@contextlib.contextmanager
def capturing(graph, pool, stream, capture_error_mode):
    assert stream is current_stream()
    stream.flush().result()
    _thread.stream = graph
    yield
    _thread.stream = stream
