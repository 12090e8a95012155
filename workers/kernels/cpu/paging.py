"""Where a step's keys and values lie, as the arguments that a compiled kernel takes last."""

from workers.kernels import Pages, Spans
from workers.kernels.cpu.jit import Array


def locate(pages: Pages, spans: Spans) -> tuple[int, int, int, int, int, Array, Array, Array]:
    return (
        pages.keys.shape[1],
        pages.keys.data_ptr(),
        pages.values.data_ptr(),
        pages.keys.stride(0) * pages.keys.itemsize,
        pages.keys.stride(1) * pages.keys.itemsize,
        spans.starts.numpy(),
        spans.positions.numpy(),
        spans.block_tables.numpy(),
    )
