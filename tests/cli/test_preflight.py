"""A bad certificate or a busy port is refused before the model loads."""

import socket
from datetime import datetime

import pytest
import trustme

from splitserve.cli.preflight import check_can_listen
from splitserve.config import GatewayConfig, WorkerConfig
from splitserve.errors import StartupError


@pytest.mark.parametrize(
    ("issue", "cause"),
    [
        (lambda ca: ca.issue_cert("another"), "Hostname mismatch"),
        (lambda ca: ca.issue_cert("splitserve", not_after=datetime(2001, 1, 1)), "expired"),
        (lambda ca: trustme.CA().issue_cert("splitserve"), "issuer"),
    ],
)
def test_a_certificate_that_peers_would_refuse_is_refused(tmp_path, issue, cause):
    authority = trustme.CA()
    leaf = issue(authority)
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    leaf.cert_chain_pems[0].write_to_path(tmp_path / "tls.crt")
    leaf.private_key_pem.write_to_path(tmp_path / "tls.key")
    with pytest.raises(StartupError, match=cause):
        check_can_listen(WorkerConfig("", port=0, cluster_tls=str(tmp_path)))


@pytest.mark.parametrize("field", ["port", "grpc_port", "probe_port"])
def test_each_port_is_checked(field):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        with pytest.raises(StartupError, match=f"another with --{field.replace('_', '-')}"):
            check_can_listen(GatewayConfig("", **{"port": 0, "grpc_port": 0, field: port}))
    with pytest.raises(StartupError, match="--port and --probe-port must differ"):
        check_can_listen(GatewayConfig("", port=port, grpc_port=0, probe_port=port))
