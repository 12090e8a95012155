"""Tells the engine when a step that it watches has computed each band of layers."""

from collections.abc import Callable
from functools import partial

from transceiver.layout import Layout
from workers.devices import Device
from workers.models.batch import Hooks
from workers.steps import LEAST_WATCHED_BLOCKS, BandsComputed


class BandReports:
    """Only a watched step runs `hooks`, so no other step pays for them."""

    def __init__(
        self, layout: Layout, device: Device, report: Callable[[BandsComputed], None]
    ) -> None:
        """`report` must wait for all that the calling thread has launched."""
        self.watch = 0  # of the step that is being launched
        self._report = report
        self.least_tokens = LEAST_WATCHED_BLOCKS * layout.block_tokens
        self.hooks: Hooks = {
            layer: partial(device.call_on_host, partial(self._computed, bands))
            for bands, layer in enumerate(layout.band_ends, 1)
        }

    def _computed(self, bands: int) -> None:
        if self.watch:  # A capture runs the hooks too.
            self._report(BandsComputed(self.watch, bands))
