"""The two places where a federated value can be."""

import enum


class PlacementLiteral(enum.Enum):
    """`CLIENTS` or `SERVER`."""

    CLIENTS = "clients"
    SERVER = "server"

    @property
    def uri(self) -> str:
        return self.value

    @property
    def default_all_equal(self) -> bool:
        return self.is_server()

    def is_server(self) -> bool:
        return self is PlacementLiteral.SERVER

    def is_clients(self) -> bool:
        return self is PlacementLiteral.CLIENTS

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"PlacementLiteral({self.uri!r})"


CLIENTS = PlacementLiteral.CLIENTS
SERVER = PlacementLiteral.SERVER
