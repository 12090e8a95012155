"""The responses that `previous_response_id` can name, in memory.

Each tenant has an equal, fixed part of the room, in which its oldest responses go first. Every
router has a copy, so reading one changes nothing: the copies forget the same ones.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

MAX_RESPONSES = 10_000
MAX_BYTES = 256 << 20


@dataclass
class _Part:
    """One tenant's. Both mappings are by the response's id, and oldest first."""

    responses: OrderedDict[str, bytes] = field(default_factory=OrderedDict)
    size_bytes: int = 0
    # News from two routers may come in either order, and a late copy must not undo a deletion.
    deleted: OrderedDict[str, None] = field(default_factory=OrderedDict)


class ResponseStore:
    def __init__(self, tenants: int) -> None:
        self.part_bytes = MAX_BYTES // tenants
        self._part_responses = max(1, MAX_RESPONSES // tenants)
        self._parts = defaultdict[str, _Part](_Part)

    def __iter__(self) -> Iterator[tuple[str, str, bytes]]:
        """Each response's tenant, id and data."""
        for tenant, part in self._parts.items():
            for id_, data in part.responses.items():
                yield tenant, id_, data

    def get(self, tenant: str, id_: str) -> bytes | None:
        return self._parts[tenant].responses.get(id_)

    def put(self, tenant: str, id_: str, data: bytes | None) -> None:
        """None deletes it. A response never changes, so a second copy is ignored."""
        part = self._parts[tenant]
        if data is None:
            part.size_bytes -= len(part.responses.pop(id_, b""))
            part.deleted[id_] = None
            if len(part.deleted) > self._part_responses:
                part.deleted.popitem(last=False)
        elif id_ not in part.responses and id_ not in part.deleted:
            part.responses[id_] = data
            part.size_bytes += len(data)
        while len(part.responses) > self._part_responses or part.size_bytes > self.part_bytes:
            _, oldest = part.responses.popitem(last=False)
            part.size_bytes -= len(oldest)
