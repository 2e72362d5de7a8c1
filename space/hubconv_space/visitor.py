"""Who is asking."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from hubconv.hub.client import Hub
from hubconv.publishing.rights import Account


@dataclass(frozen=True)
class SignIn:
    name: str
    token: str = field(repr=False)
    # In seconds since 1970. It is None for a token that states no end.
    expires_at: float | None = None

    @classmethod
    def with_token(cls, token: str) -> Self:
        """Asks the Hub whose token it is."""
        return cls(Account(Hub(token or False, patience=0)).name, token)

    def ends_within(self, seconds: float) -> bool:
        return self.expires_at is not None and self.expires_at < time.time() + seconds


@dataclass(frozen=True)
class Visitor:
    # A secret that only this browser or program knows. It is empty if the browser sends no cookie.
    secret: str = field(repr=False)
    # The network address, if a proxy names one.
    address: str = ""
    sign_in: SignIn | None = None
    sign_in_has_expired: bool = False

    @property
    def token(self) -> str | bool:
        """Gives the visitor's token, or False. None would mean the server's own."""
        return self.sign_in.token if self.sign_in else False

    @property
    def owner(self) -> str:
        """Gives whom a job belongs to that this visitor starts."""
        return f"user {self.sign_in.name}" if self.sign_in else self._as_guest

    @property
    def quota(self) -> str:
        """Gives what the limit of one job applies to. A guest could get new cookies without end."""
        if self.address and not self.sign_in:
            return f"address {self.address}"
        return self.owner

    def owns(self, owner: str) -> bool:
        """Tells whether a job is theirs. One that they began as a guest stays so when they sign in."""
        return owner in (self.owner, self._as_guest)

    @property
    def _as_guest(self) -> str:
        return f"guest {self.secret}"


def forwarded_address(headers: Mapping[str, str]) -> str:
    return headers.get("x-forwarded-for", "").partition(",")[0].strip()
