"""The ways in which fetching pages from a peer can fall short."""

from splitserve.errors import SplitserveError


class TransferError(SplitserveError):
    """Pages could not be fetched from a peer."""

    grpc_status = "ABORTED"


class SilenceError(TransferError):
    """The peer did not answer in time, as when it is frozen or cut off."""


class DeclinedError(TransferError):
    """The peer is draining, no longer has the pages, or is suspended. This is no new failure."""
