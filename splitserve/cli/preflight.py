"""Checks a role's ports and certificates, so that it fails now and not after a long load."""

from splitserve.config import GatewayConfig, WorkerConfig
from splitserve.errors import StartupError
from splitserve.rpc import network
from splitserve.rpc.security import Cluster, front_credentials
from splitserve.transfer import net_device


def check_doors(config: GatewayConfig | WorkerConfig) -> None:
    ports = {"--port": config.port}
    if isinstance(config, GatewayConfig):
        ports["--grpc-port"] = config.grpc_port
        _check_ports(config, ports)
        front_credentials(config.ssl_certfile, config.ssl_keyfile)
    else:
        _check_exposure(config)
        _check_ports(config, ports)
        net_device.choose(config.host, config.transfer_interface)
    Cluster(config)


def _check_ports(config: GatewayConfig | WorkerConfig, ports: dict[str, int]) -> None:
    ports = ports | {"--probe-port": config.probe_port or 0}
    for flag, port in ports.items():
        if len(sharing := [each for each in ports if port and ports[each] == port]) > 1:
            raise StartupError(f"{' and '.join(sharing)} must differ")
        network.bind(config.host, port, flag).close()


def _check_exposure(config: WorkerConfig) -> None:
    if not (
        network.is_loopback(config.host) or config.cluster_token or config.allow_unauthenticated
    ):
        raise StartupError(
            f"anyone who reaches {config.host} could use this worker: set SPLITSERVE_CLUSTER_TOKEN,"
            " or give --allow-unauthenticated"
        )
