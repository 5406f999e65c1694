"""Calls to the routes that a gateway serves only over HTTP, such as /server_info."""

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


def ssl_context(tls: Tls) -> ssl.SSLContext:
    """Return a context that trusts the CA certificate in the file `tls`, or else the system's."""
    authority_file = None if isinstance(tls, bool) else tls
    try:
        return ssl.create_default_context(cafile=authority_file)
    except OSError as error:
        raise SplitserveError(f"cannot use the authority in {tls}: {error.strerror}") from None


def fetch_json(
    url: str, key: str | None, tls: Tls = True, method: str = "GET", seconds: float = 90
) -> dict[str, Any]:
    """Send a request with no body, and return the JSON object that answers it within `seconds`.

    It uses no proxy, because the gRPC calls to the same gateway use none.
    """
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=ssl_context(tls))
    )
    request = urllib.request.Request(url, headers=dict(bearer(key)), method=method)
    try:
        with opener.open(request, timeout=seconds) as reply:
            return dict(json.load(reply))
    except urllib.error.HTTPError as error:
        reason = error.reason
        with contextlib.suppress(ValueError, LookupError, TypeError):
            reason = json.load(error)["error"]["message"]
        raise from_http_status(error.code, f"{url}: {reason}") from None
    except OSError as error:
        cause = getattr(error, "reason", error)
        raise UnavailableError(f"no gateway answers at {url}: {cause}") from None
    except (ValueError, TypeError, http.client.HTTPException):
        raise SplitserveError(f"{url} is not a splitserve gateway's HTTP port") from None
