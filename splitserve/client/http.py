"""Single HTTP calls of a gateway's own routes."""

import contextlib
import http.client
import json
import ssl
import urllib.error
import urllib.request
from typing import Any

from splitserve.client.connection import Tls
from splitserve.errors import SplitserveError, UnavailableError, from_http_status
from splitserve.rpc.security import bearer


def trusting(tls: Tls) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=None if isinstance(tls, bool) else tls)
    except OSError as error:
        raise SplitserveError(f"cannot use the authority in {tls}: {error.strerror}") from None


def fetch(
    url: str, key: str | None, tls: Tls = True, method: str = "GET", seconds: float = 90
) -> dict[str, Any]:
    """It goes through no proxy, as the gRPC calls to the same gateway do not."""
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trusting(tls))
    request = urllib.request.Request(url, headers=dict(bearer(key)), method=method)
    try:
        with urllib.request.build_opener(*handlers).open(request, timeout=seconds) as reply:
            return dict(json.load(reply))
    except urllib.error.HTTPError as error:
        reason = error.reason
        with contextlib.suppress(ValueError, LookupError, TypeError):
            reason = json.load(error)["error"]["message"]
        raise from_http_status(error.code, f"{url}: {reason}") from None
    except OSError as error:
        raise UnavailableError(
            f"no gateway answers at {url}: {getattr(error, 'reason', error)}"
        ) from None
    except (ValueError, TypeError, http.client.HTTPException):
        raise SplitserveError(f"{url} is not a splitserve gateway's HTTP port") from None
