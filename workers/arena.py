"""The one allocation that holds all of a worker's pools."""

import mmap

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from transceiver.layout import Integers, Layout


class Arena:
    def __init__(self, layout: Layout, extents: int) -> None:
        self.layout = layout
        self.size = max(mmap.PAGESIZE, extents * layout.extent_bytes)
        # The system backs a page only once it is written, so an unused cache costs nothing.
        memory = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self.address = self._bytes.data_ptr()

    def page(self, group: int, page: int) -> npt.NDArray[np.uint8]:
        start = int(self.layout.offsets(group, [page])[0])
        return self._bytes[start : start + self.layout.page_bytes[group]].numpy()

    def locate(self, group: int, pages: Integers) -> Tensor:
        """Turn page numbers into indices along the first axis of a `view`."""
        places = self.layout.offsets(group, pages) // self.layout.alignment
        return torch.from_numpy(places.astype(np.int32))

    def view(
        self, group: int, layer: int, part: int, dtype: torch.dtype, shape: tuple[int, ...]
    ) -> Tensor:
        """One layer's array that starts at `part`, in every place where a page could lie."""
        layout, offset = self.layout, self.layout.within_page(group, layer, part)
        places = (self.size - layout.page_bytes[group]) // layout.alignment + 1
        strides = torch.empty(shape, device="meta").stride()
        return self._bytes.view(dtype).as_strided(
            (places, *shape),
            (layout.alignment // dtype.itemsize, *strides),
            offset // dtype.itemsize,
        )
