"""Holds the private name of Ray that the stock sweep needs to stay on this machine."""

from ray._private.node import Node


def never_start_the_dashboard() -> None:
    """Its process asks the clouds' metadata servers, even with the dashboard turned off."""
    Node.start_api_server = lambda *args, **kwargs: None  # type: ignore[method-assign]
