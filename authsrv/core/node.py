"""A node is one running authsrv: its settings, clock, database, mailer and chain clients."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime, timedelta
from email.utils import formataddr
from functools import cached_property
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

from sqlalchemy.orm import sessionmaker

from authsrv.core.clock import Clock, is_recent, system_clock
from authsrv.core.db.backup import is_restored, refuse_if_restored, skip_lost_event_ids
from authsrv.core.db.engine import Restored, open_engine
from authsrv.core.db.migrations import prepare
from authsrv.core.outbound.chain import Chains
from authsrv.core.outbound.mail import Mailer
from authsrv.core.outbound.resilience import Bulkhead
from authsrv.core.settings import Settings

log = logging.getLogger(__name__)

T = TypeVar("T")

_TRUSTED_FOR = timedelta(seconds=1)
_AS_SENT = {"synchronize_session": False}  # an UPDATE or a DELETE leaves loaded objects as they are


class Node:
    def __init__(
        self,
        settings: Settings,
        clock: Clock = system_clock,
        *,
        demo: bool = False,
        migrate: bool = False,
    ) -> None:
        self.settings = settings
        self.clock = clock
        self.database_url = settings.resolve_database_url()
        self.engine = open_engine(self.database_url, pool_size=settings.database_pool_size)
        self.revision = prepare(self.engine, migrate=migrate or demo)
        self.session = sessionmaker(self.engine, expire_on_commit=False, execution_options=_AS_SENT)
        self._trusted_at: datetime | None = None
        with self.engine.connect() as db:
            if is_restored(db):  # commands still work, and their events must reach every reader
                log.warning("%s", Restored())
                skip_lost_event_ids(db, clock())
                db.commit()

        self.mailer = make_mailer(settings)
        self.prints_codes = self.mailer is None and (demo or settings.on_loopback)

        self.chains = Chains(settings.rpc_urls, clock=clock)
        self._shared: dict[object, Any] = {}
        self.on_close = ExitStack()  # features add what must stop before the database is closed
        self.source_calls = Bulkhead()
        self.wallet_calls = Bulkhead()
        self.document_calls = Bulkhead()

    @cached_property
    def secret_key(self) -> str:
        return self.settings.resolve_secret_key()

    @property
    def sends_codes(self) -> bool:
        return self.mailer is not None or self.prints_codes

    @property
    def offers_email(self) -> bool:
        return self.settings.allows("email") and self.sends_codes

    def require_trusted_database(self) -> None:
        """Raise if the database was restored, even while this node ran. Ask it once a second."""
        now = self.clock()
        if not is_recent(self._trusted_at, now, _TRUSTED_FOR):
            refuse_if_restored(self.engine)
            self._trusted_at = now

    def url(self, path: str) -> str:
        return self.settings.issuer + path

    def shared(self, make: Callable[["Node"], T]) -> T:
        """Return `make(self)`, built once for this node. Features keep clients and caches here."""
        if make not in self._shared:
            self._shared.setdefault(make, make(self))
        return cast("T", self._shared[make])

    def close(self) -> None:
        self.on_close.close()
        self.engine.dispose()


def make_mailer(settings: Settings) -> Mailer | None:
    if not settings.smtp_url:
        return None
    domain = "localhost" if settings.on_loopback else str(urlsplit(settings.issuer).hostname)
    sender = settings.mail_from or formataddr((settings.service_name, "no-reply@localhost"))
    return Mailer(settings.smtp_url, sender, domain)
