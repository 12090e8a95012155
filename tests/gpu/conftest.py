import pytest
from triton.runtime import interpreter

from tests.gpu.hardware import REAL
from tests.gpu.simulated import Machine
from workers.devices import gpu
from workers.runner import warmup
from workers.runner.graphs import Graphs


@pytest.fixture(scope="session", autouse=True)
def usable_gpu():
    if REAL and (reason := gpu.obstacle()):
        pytest.exit(f"these tests need a GPU, but {reason}.", returncode=1)


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """It spends most of its time patching Triton's language at every call. Once a launch does."""
    scopes, patch, launch = {}, interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.fixture
def machine(monkeypatch):
    """A simulated GPU that interprets the Triton kernels, or None where the GPU is real."""
    return None if REAL else Machine(monkeypatch)


@pytest.fixture
def quick(machine):
    """The same for long runs, with the CPU's kernels in place of the interpreter."""
    if machine:
        machine.use_fast_kernels()
    return machine


@pytest.fixture
def replays(monkeypatch):
    """The padded size of each step of decode alone that a graph has run."""
    sizes, run = [], Graphs.run

    def counted(graphs, graph, packed):
        if graph.shape.own_spans == graph.shape.tokens:
            sizes.append(graph.shape.tokens)
        return run(graphs, graph, packed)

    monkeypatch.setattr(Graphs, "run", counted)
    return sizes


@pytest.fixture
def brief(machine, monkeypatch):
    """Interpreted kernels with no profile run, which would take most of a test's time."""
    if machine:
        monkeypatch.setattr(warmup, "profile_steps", lambda *_: [])
