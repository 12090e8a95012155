"""Serves the dashboard as one page that holds no data, and may load and run nothing else."""

import base64
import hashlib
import json
from importlib import resources

from starlette.responses import HTMLResponse

from router.observability.explanations import EXPLANATIONS

# They become one module, since a browser could not send the key to import them.
_SCRIPTS = (
    "text",
    "server",
    "figures",
    "cluster",
    "transfers",
    "splits",
    "events",
    "charts",
    "search",
    "requests",
    "prompt",
    "dashboard",
)


class Dashboard:
    def __init__(self) -> None:
        folder = resources.files("router.observability") / "page"
        page, style = ((folder / f"dashboard.{end}").read_text("utf-8") for end in ("html", "css"))
        script = f"const EXPLANATIONS = {json.dumps(EXPLANATIONS)};\n"
        script += "".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
        page = page.replace("<style></style>", f"<style>{style}</style>")
        self._page = page.replace("<script></script>", f'<script type="module">{script}</script>')
        policy = (
            f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
            "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
            "frame-ancestors 'none'; require-trusted-types-for 'script'"
        )
        self._headers = {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}

    def response(self, status: int = 200) -> HTMLResponse:
        return HTMLResponse(self._page, status, self._headers)


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
