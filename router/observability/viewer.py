"""What a caller may see of the server's use.

With two tenants, any total of the whole server gives the other's usage away, by subtraction. So a
tenant among several sees its own counts, and of the cluster only its shape and its health.
"""

from dataclasses import dataclass

from router.settings import ANONYMOUS, RouterSettings, Tenant


@dataclass(frozen=True)
class Viewer:
    only_tenant: str | None = None  # None if it sees the whole server's use
    sees_names: bool = True  # of tenants

    def sees(self, tenant: str) -> bool:
        return self.only_tenant in (None, tenant)

    @property
    def sees_totals(self) -> bool:
        return self.only_tenant is None


EVERYTHING = Viewer()


def viewer_for(tenant: Tenant, is_admin: bool, settings: RouterSettings) -> Viewer:
    if tenant is ANONYMOUS:  # It gets only to /metrics, and only by `metrics_without_key`.
        return Viewer(sees_names=False)
    if is_admin or len(settings.tenants) == 1:
        return EVERYTHING
    return Viewer(only_tenant=tenant.name)
