"""Keeps web pages away from a server that has no API key.

A browser lets any page send requests to any address that its user can reach, loopback included.
A page has two ways in, and each leaves a header that the page cannot forge:

- It sends a request to our address. `Origin` or `Sec-Fetch-Site` then names another site.
- It makes its own name resolve to our address, which is DNS rebinding. The browser then takes us
  for the page's own site, but `Host` still has the page's name.
"""

import ipaddress
import socket

from starlette.datastructures import Headers
from starlette.types import Scope

from router.errors import ApiError
from router.settings import RouterSettings, is_loopback

# A server on every interface prints "0.0.0.0" or "::" as its address. "host.docker.internal" is
# how a container calls the machine that it runs on.
_LOCAL_NAMES = ("0.0.0.0", "::", "host.docker.internal")
# Nobody can register a name under these.
_PRIVATE_DOMAINS = (".local", ".internal", ".home.arpa")
_PAGE_HEADERS = ("origin", "referer", "sec-fetch-site")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


class SiteCheck:
    def __init__(self, settings: RouterSettings) -> None:
        self._is_on_loopback = is_loopback(settings.host)
        self._allowed_hosts = settings.allowed_hosts
        hosts = (*settings.allowed_hosts, settings.host, socket.gethostname())
        self._own_names = {*_LOCAL_NAMES, *map(_host_name, hosts)}

    def check(self, scope: Scope, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        # Programs call a server on a network by any name that they like, and are no danger.
        must_know_host = self._is_on_loopback or _is_from_browser(headers)
        if host and must_know_host and not self._is_own(_host_name(host)):
            message = (
                f"This server has no API key, and {host[:200]!r} is not a name that it knows for "
                "itself. Start it with that name in --allowed-hosts, or with --api-key."
            )
            raise ApiError(message, status=403)
        if self._is_from_another_site(headers, host) and not _opens_dashboard(scope, headers):
            message = (
                "This server has no API key, so it refuses requests from other sites' pages. If "
                "the page came through your own proxy, give the proxy's HOST or HOST:PORT in "
                "--allowed-hosts. Otherwise start the server with --api-key."
            )
            raise ApiError(message, status=403)

    def _is_own(self, name: str) -> bool:
        if name in self._own_names or is_loopback(name) or name.endswith(".localhost"):
            return True
        if self._is_on_loopback:
            return False
        is_private = "." not in name or name.endswith(_PRIVATE_DOMAINS)
        return is_private or _is_address(name)

    def _is_from_another_site(self, headers: Headers, host: str) -> bool:
        # "same-site" is refused too: it is what a page on another local port sends.
        if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            return True
        origin = headers.get("origin")
        if origin is None:
            return False
        scheme, _, origin_host = origin.lower().partition("://")
        is_ours = origin_host == host or origin_host in self._allowed_hosts
        return not (scheme in ("http", "https") and is_ours)


def is_proxied(headers: Headers) -> bool:
    return any(name in headers for name in _PROXY_HEADERS)


def _is_from_browser(headers: Headers) -> bool:
    """Over plain HTTP, a page's GET may have none of a page's headers."""
    has_browser_engine = "Gecko" in headers.get("user-agent", "")  # Chrome and Safari say it too.
    return has_browser_engine or any(name in headers for name in _PAGE_HEADERS)


def _opens_dashboard(scope: Scope, headers: Headers) -> bool:
    """Any page may link to ours, which holds no data."""
    is_link = headers.get("sec-fetch-dest") == "document"
    return is_link and scope["method"] == "GET" and scope["path"] == "/"


def _host_name(host: str) -> str:
    """Leaves out the port, which a forwarded connection changes."""
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host.partition(":")[0].removesuffix(".").lower()


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
