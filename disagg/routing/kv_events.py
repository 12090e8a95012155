"""Runs the publisher of KV events beside a cluster that supervises, if one was asked for."""

import asyncio
import contextlib
from collections.abc import Iterator

from router.dispatch.cluster import Cluster
from router.observability.kv_event_publisher import KVEventPublisher
from workers.settings import SetupError


@contextlib.contextmanager
def publishing(cluster: Cluster) -> Iterator[None]:
    """Enter it within the cluster's event loop."""
    settings = cluster.registry.settings.kv_events
    if settings is None:
        yield
        return
    try:
        publisher = KVEventPublisher(settings, cluster)
    except ValueError as error:
        raise SetupError(
            f"kv_events_config: {error}. Give a free endpoint, such as tcp://*:5557."
        ) from None
    listening = asyncio.create_task(publisher.listen())
    try:
        yield
    finally:
        cluster.on_report = None
        listening.cancel()
        publisher.close()
