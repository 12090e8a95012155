import pytest
from triton.runtime import interpreter

from tests.gpu.hardware import REAL
from tests.gpu.simulated import Machine
from workers.devices import gpu
from workers.engine.graphs import DecodeGraphs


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
    """The batch size of each graph that has run."""
    sizes, run = [], DecodeGraphs.run

    def counted(graphs, inputs):
        sizes.append(len(inputs.tokens))
        return run(graphs, inputs)

    monkeypatch.setattr(DecodeGraphs, "run", counted)
    return sizes
