"""Who may use the server: the tenants with their API keys, and the admin key."""

import os
import re

from disagg.config.keys import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, File, TenantKeys
from router.settings import ADMIN, Tenant
from workers.settings import SetupError


def tenants_and_admin_key(file: File, api_key: str | None) -> tuple[tuple[Tenant, ...], str | None]:
    """`api_key` is the flag's. It belongs to the tenant `default`."""
    if api_key is None:
        api_key = os.environ.get(API_KEY_VARIABLE)
    admin_key = file.admin_key
    if admin_key is None:
        admin_key = os.environ.get(ADMIN_KEY_VARIABLE)

    tenants = [_tenant(keys) for keys in file.tenants]
    if api_key is not None or not tenants:
        tenants.insert(0, Tenant(api_key=api_key))
    _check(tenants, admin_key)
    return tuple(tenants), admin_key


def _tenant(keys: TenantKeys) -> Tenant:
    if (keys.api_key is None) == (keys.api_key_env is None):
        raise SetupError(f"the tenant {keys.name} needs one of api_key and api_key_env.")
    api_key = os.environ.get(keys.api_key_env) if keys.api_key_env else keys.api_key
    if api_key is None:
        raise SetupError(f"the tenant {keys.name} has no key: {keys.api_key_env} is not set.")
    return Tenant(
        name=keys.name, api_key=api_key, weight=keys.weight, private_cache=keys.private_cache
    )


def _check(tenants: list[Tenant], admin_key: str | None) -> None:
    api_keys = [tenant.api_key for tenant in tenants if tenant.api_key is not None]
    if admin_key is not None:
        api_keys.append(admin_key)
    # An empty key is mostly a shell variable that was never set, and must not open the server.
    if not all(re.fullmatch("[!-~]+", key) for key in api_keys):
        raise SetupError("the API key must be printable ASCII without spaces, and not empty.")
    names = [ADMIN.name, *(tenant.name for tenant in tenants)]
    if _has_repeats(api_keys) or _has_repeats(names):
        raise SetupError("each tenant needs a key and a name of its own, other than the admin's.")


def _has_repeats(words: list[str]) -> bool:
    return len(set(words)) < len(words)
