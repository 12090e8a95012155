"""A server's log, on standard error: one line for each record, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime

_OUR_PACKAGES = ("disagg", "router", "workers", "transceiver")


class _Formatter(logging.Formatter):
    def __init__(self, is_json: bool, source: str) -> None:
        super().__init__()
        self._is_json = is_json
        self._source = source

    def format(self, record: logging.LogRecord) -> str:
        """A record's `facts` are always written as JSON values, so a client cannot forge a line."""
        created = datetime.fromtimestamp(record.created, UTC)
        time = created.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        message = super().format(record)
        all_facts = getattr(record, "facts", {})
        facts = {name: value for name, value in all_facts.items() if value is not None}
        if self._is_json:
            level = record.levelname.lower()
            line = {"time": time, "level": level, "source": self._source, "message": message}
            return json.dumps(line | facts)
        pairs = "".join(f" {name}={json.dumps(value)}" for name, value in facts.items())
        return f"{time} {record.levelname} {self._source}: {message}{pairs}"


def configure(level: str | None, format_: str | None, source: str) -> None:
    """`source` names the process. With no format, a line is only its message.

    The level is for our own packages. Other libraries log only their warnings.
    """
    handler = logging.StreamHandler()
    if format_:
        handler.setFormatter(_Formatter(is_json=format_ == "json", source=source))
    else:
        handler.setFormatter(logging.Formatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel((level or "info").upper())
