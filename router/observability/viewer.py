"""What a caller may see of the server's use.

With two tenants, any total of the whole server gives the other's usage away, by subtraction. So a
tenant among several sees its own counts, and of the cluster only its shape and its health. The one
exception is why its own requests were not split, which may say that a role was busy.
"""

from dataclasses import dataclass

from router.settings import ANONYMOUS, RouterSettings, Tenant


@dataclass(frozen=True)
class Viewer:
    only_tenant: str | None = None  # None for a viewer that sees the whole server's use
    sees_names: bool = True  # whether /metrics may name tenants

    def sees(self, tenant: str) -> bool:
        return self.sees_totals or tenant == self.only_tenant

    @property
    def sees_totals(self) -> bool:
        return self.only_tenant is None


EVERYTHING = Viewer()


def viewer_for(tenant: Tenant, is_admin: bool, settings: RouterSettings) -> Viewer:
    # A caller with no key gets this far only for /metrics, under `metrics_without_key`.
    if tenant is ANONYMOUS:
        return Viewer(sees_names=False)
    if is_admin or len(settings.tenants) == 1:
        return EVERYTHING
    return Viewer(only_tenant=tenant.name)
