"""Tells which tenant a key belongs to. With several API keys, each is a tenant."""

from contextvars import ContextVar
from typing import NamedTuple

from splitserve.config import GatewayConfig
from splitserve.rpc.security import is_authorized


class Tenant(NamedTuple):
    """Whoever sent a request. A server with one key or none has one tenant, which has no name."""

    name: str = ""
    is_isolated: bool = False

    @property
    def cache_owner(self) -> str:
        """What its requests' namespaces get, so that they share pages with no other tenant's."""
        return self.name if self.is_isolated else ""


# The tenant of the request that the current task serves.
current_tenant: ContextVar[Tenant] = ContextVar("current_tenant", default=Tenant())  # noqa: B039


class ApiKeys:
    """The keys that a gateway takes."""

    def __init__(self, config: GatewayConfig) -> None:
        keys = config.tenant_keys
        self._tenant_by_key = {
            key: Tenant(name, config.isolate_tenants) for name, key in keys.items()
        }
        # Tenants must not administer each other's requests, so only one key can stand in for this.
        self._admin_key = config.admin_api_key or config.api_key
        self.has_admin_key = bool(config.admin_api_key) or len(keys) > 1

    def find_tenant(self, *authorizations: str) -> Tenant | None:
        """Return the tenant whose key one of these Authorization values has, or None."""
        if not self._tenant_by_key:
            return Tenant()
        # Every key is compared, so that the time taken does not tell which one matched.
        matches = [
            tenant
            for authorization in authorizations
            for key, tenant in self._tenant_by_key.items()
            if is_authorized(authorization, key)
        ]
        return matches[0] if matches else None

    def is_admin(self, *authorizations: str) -> bool:
        """Return whether one of these Authorization values has the key for admin routes."""
        return any(is_authorized(value, self._admin_key) for value in authorizations)
