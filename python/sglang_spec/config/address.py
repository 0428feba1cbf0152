"""Where a drafter listens."""

import dataclasses
import ipaddress
from urllib.parse import urlsplit

SCHEMES = ("zmq", "grpc")
MAX_ADDRESSES = 256  # in one list; each has a thread


@dataclasses.dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int

    @classmethod
    def parse(cls, url: str) -> "Address":
        try:
            parts = urlsplit(url.strip())
            host, port = parts.hostname, parts.port
            extra = parts.path.strip("/") or parts.query or parts.fragment or parts.username
            if parts.scheme in SCHEMES and host and port and not extra:
                return cls(parts.scheme, host, port)
        except ValueError:
            pass
        raise ValueError(f"expected zmq://host:port or grpc://host:port, got {url!r}")

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


DEFAULT_ADDRESS = Address("zmq", "127.0.0.1", 30009)


def parse_addresses(urls: str) -> tuple[Address, ...]:
    """Reads `URL[,URL]`, without repeats."""
    items = [url for url in urls.split(",") if url.strip()] or [urls]
    if len(items) > MAX_ADDRESSES:
        raise ValueError(f"expected at most {MAX_ADDRESSES} addresses, got {len(items)}")
    return tuple(dict.fromkeys(map(Address.parse, items)))
