"""The responses that `previous_response_id` can name, in memory.

Each tenant has an equal, fixed part of the room, in which its oldest responses go first. Every
router has a copy of the store. Reading a response does not make it younger, so that all the copies
forget the same ones.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

MAX_RESPONSES = 10_000
MAX_BYTES = 256 << 20


@dataclass
class _TenantResponses:
    """Both mappings are by the response's id, and oldest first."""

    responses: OrderedDict[str, bytes] = field(default_factory=OrderedDict)
    size_bytes: int = 0
    # News from two routers may come in either order, and a late copy must not undo a deletion.
    deleted: OrderedDict[str, None] = field(default_factory=OrderedDict)


class ResponseStore:
    def __init__(self, tenants: int) -> None:
        self.part_bytes = MAX_BYTES // tenants
        self._part_responses = max(1, MAX_RESPONSES // tenants)
        self._parts = defaultdict[str, _TenantResponses](_TenantResponses)

    def __iter__(self) -> Iterator[tuple[str, str, bytes]]:
        """Each response's tenant, id and data."""
        for tenant, part in self._parts.items():
            for response_id, data in part.responses.items():
                yield tenant, response_id, data

    def get(self, tenant: str, response_id: str) -> bytes | None:
        return self._parts[tenant].responses.get(response_id)

    def put(self, tenant: str, response_id: str, data: bytes | None) -> None:
        """With no `data`, deletes the response. A second copy of a response is ignored."""
        part = self._parts[tenant]
        if data is None:
            self._delete(part, response_id)
        elif response_id not in part.responses and response_id not in part.deleted:
            self._add(part, response_id, data)

    def _delete(self, part: _TenantResponses, response_id: str) -> None:
        part.size_bytes -= len(part.responses.pop(response_id, b""))
        part.deleted[response_id] = None
        if len(part.deleted) > self._part_responses:
            part.deleted.popitem(last=False)

    def _add(self, part: _TenantResponses, response_id: str, data: bytes) -> None:
        part.responses[response_id] = data
        part.size_bytes += len(data)
        while len(part.responses) > self._part_responses or part.size_bytes > self.part_bytes:
            _, oldest = part.responses.popitem(last=False)
            part.size_bytes -= len(oldest)
