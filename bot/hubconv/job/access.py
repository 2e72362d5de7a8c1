"""What one call may use: its token, its patience with the Hub, and the commits that it has settled on."""

import threading
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from hubconv.hub.address import Address

if TYPE_CHECKING:
    from hubconv.hub.client import Hub
    from hubconv.hub.snapshot import Snapshot


@dataclass(frozen=True)
class Access:
    """What one call may use."""

    token: str | bool | None = None
    cancel: threading.Event | None = None
    # For a public server: no path, family file or cached repo of the machine's own.
    hub_only: bool = False
    # The name of the token's owner, if the caller has asked the Hub already.
    account_name: str | None = None
    # For jobs that run at once: wait for an output that another is writing, and do not fail.
    waits_for_lock: bool = False
    # The seconds to wait out the Hub's failures for, if not the default.
    patience: int | None = None
    # The commit that each repo and revision stands for in this job, on every machine that works on it.
    pins: dict[tuple[str, str | None], str] = field(default_factory=dict)

    @property
    def keeps_work(self) -> bool:
        """Tells whether a job that is cut short leaves its finished pieces. A server needs the disk."""
        return not self.hub_only

    @cached_property
    def hub(self) -> "Hub":
        # A local conversion never pays for importing the Hub client.
        from hubconv.hub.client import Hub

        # A server has a visitor waiting for the answer, unless it says otherwise.
        patience = 0 if self.hub_only and self.patience is None else self.patience
        return Hub(self.token, self.cancel, patience)

    def open_input(self, address: Address) -> "Snapshot":
        """Opens a repo that the job reads. Asked again, it gives the same commit."""
        from hubconv.hub.snapshot import open_snapshot

        name = address.repo, address.revision
        revision = self.pins.get(name, address.revision)
        snapshot = open_snapshot(self.hub, address.repo, revision, use_cache=not self.hub_only)
        self.pins[name] = snapshot.commit
        return snapshot
