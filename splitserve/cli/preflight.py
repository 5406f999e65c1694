"""Checks a role's ports and certificates, so that it fails at once and not after a long load."""

from splitserve.config import GatewayConfig, RoleConfig, WorkerConfig
from splitserve.errors import StartupError
from splitserve.rpc import network
from splitserve.rpc.security import Cluster, gateway_credentials
from splitserve.transfer import net_device


def check_can_listen(config: GatewayConfig | WorkerConfig) -> None:
    """Raise `StartupError` unless the role could safely open its ports with this config.

    Network devices and certificates are checked by loading them as the role will.
    """
    if isinstance(config, GatewayConfig):
        _check_ports(config, {"--port": config.port, "--grpc-port": config.grpc_port})
        gateway_credentials(config.ssl_certfile, config.ssl_keyfile)
    else:
        _check_exposure(config)
        _check_ports(config, {"--port": config.port})
        net_device.choose(config.host, config.transfer_interface)
    Cluster(config)


def _check_ports(config: RoleConfig, ports_by_flag: dict[str, int]) -> None:
    """Check that these ports and the probe port all differ and are free. Port 0 is any free one."""
    ports_by_flag = ports_by_flag | {"--probe-port": config.probe_port or 0}
    for flag, port in ports_by_flag.items():
        flags_with_port = [name for name, value in ports_by_flag.items() if value == port]
        if port and len(flags_with_port) > 1:
            raise StartupError(f"{' and '.join(flags_with_port)} must differ")
        network.bind(config.host, port, flag).close()


def _check_exposure(config: WorkerConfig) -> None:
    """Refuse to start a worker that listens beyond loopback with no cluster token.

    --allow-unauthenticated turns this check off.
    """
    if network.is_loopback(config.host) or config.cluster_token or config.allow_unauthenticated:
        return
    raise StartupError(
        f"anyone who reaches {config.host} could use this worker: set SPLITSERVE_CLUSTER_TOKEN,"
        " or give --allow-unauthenticated"
    )
