"""`Tenant`: one customer's view of a runtime."""

from greenroom.actors.handles.tenant import TenantAccount


class Tenant(TenantAccount):
    """What `runtime.tenant(name)` returns. It holds only the name, so it is cheap to make."""
