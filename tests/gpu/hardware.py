"""These tests run on a GPU under `make test-gpu`, and otherwise in Triton's interpreter."""

import os

import pytest

REAL = os.environ["TRITON_INTERPRET"] == "0"
DEVICE = "cuda" if REAL else "cpu"

needs_gpu = pytest.mark.skipif(not REAL, reason="runs on a GPU, under `make test-gpu`")
needs_no_gpu = pytest.mark.skipif(REAL, reason="runs without a GPU, under `make test`")
