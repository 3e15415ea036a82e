"""Settings, from AUTHSRV_* environment variables or `.env`.

The text under each field is its entry in docs/reference/settings.md.
"""

import os
import re
import secrets
import tempfile
from contextlib import suppress
from email.utils import parseaddr
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FilePath,
    HttpUrl,
    IPvAnyNetwork,
    PositiveInt,
    ValidationError,
    model_validator,
)

from authsrv.core.environment import SettingsError, as_json, as_list, as_names, read_variables
from authsrv.core.text import one_line
from authsrv.guard.protocol.urls import is_loopback, origin, split_secure_url


def _issuer(url: str) -> str:
    parts = split_secure_url(url)
    if parts.path.strip("/") or parts.query:
        raise ValueError("must be an origin with no path, such as https://auth.example.com")
    return origin(parts)


def _secure_url(url: str) -> str:
    split_secure_url(url)
    return url


DEFAULT_PORT = 8000
SMTP_PORTS = {"smtp": 587, "smtps": 465, "smtp+plain": 25}  # each scheme's default
REGISTRY = r"eip155:[1-9][0-9]*:0x[0-9a-f]{40}"
POSTGRES_URL = r"postgres(?:ql)?(?:\+psycopg)?://(.+)"


def parse_database_url(url: str) -> str:
    if re.fullmatch(r"sqlite:///(?!:memory:).+", url):
        return url
    if postgres := re.fullmatch(POSTGRES_URL, url):
        return f"postgresql+psycopg://{postgres[1]}"
    raise ValueError("must be postgresql://user:password@host/database or sqlite:///path")


def _smtp_url(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in SMTP_PORTS and parts.hostname and parts.port != 0:
            return url
    raise ValueError("must be smtp://user:password@host:587, with the password percent-encoded")


def _sender(sender: str) -> str:
    if "@" not in parseaddr(sender)[1] or len(sender.splitlines()) > 1:
        raise ValueError("must be an address, such as Acme <sign-in@example.com>")
    return one_line(sender)


def _registry(name: str) -> str:
    if not re.fullmatch(REGISTRY, name.lower()):
        raise ValueError("must be eip155:<chain id>:<contract address>")
    return name.lower()


def _color(color: str) -> str:
    if not (found := re.fullmatch(r"#?([0-9a-f]{3}|[0-9a-f]{6})", color.lower())):
        raise ValueError("must be a hex colour, such as #1f5eff")
    return "#" + "".join(digit * (6 // len(found[1])) for digit in found[1])


def _link(url: str) -> str:
    if not url.startswith(("https://", "http://", "mailto:")):
        raise ValueError("must start with https:// or mailto:")
    return url


SignInMethod = Literal["email", "google", "wallet", "passkey", "external"]
PageUrl = Annotated[str, AfterValidator(_link)]
ServiceUrl = Annotated[str, AfterValidator(lambda url: _secure_url(url).rstrip("/"))]
Secret = Annotated[str | None, Field(repr=False)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, str_strip_whitespace=True, validate_default=True)

    issuer: Annotated[str, AfterValidator(_issuer)] = f"http://127.0.0.1:{DEFAULT_PORT}"
    """The public origin, with no path; https unless on loopback. Changing it disconnects apps."""
    data_dir: Path = Path("authsrv-data")
    """Holds the SQLite database and the generated secret key. Only authsrv's account reads them."""
    database_url: Annotated[str, AfterValidator(parse_database_url)] | None = Field(
        None, repr=False
    )
    """`postgresql://…` (needs the `postgres` extra) or `sqlite:///path`."""
    database_pool_size: int = Field(24, ge=4, le=1000)
    """The most connections that a worker opens, beside three for checking tokens."""
    secret_key: str | None = Field(None, min_length=32, repr=False)
    """Signs cookies, email codes, push messages and webhooks. The same on every node."""
    trusted_proxies: Annotated[tuple[IPvAnyNetwork, ...], BeforeValidator(as_list)] = ()
    """Addresses or networks whose `X-Forwarded-` headers count, separated by commas."""
    metrics_token: str | None = Field(None, min_length=16, repr=False)
    """Turns on `/metrics`, and is its bearer token."""
    history_days: int = Field(400, ge=2, le=36500)
    """How long events, writes and ended connections are kept."""

    smtp_url: Annotated[str, AfterValidator(_smtp_url)] | None = Field(None, repr=False)
    """The mail server, such as `smtp://user:password@smtp.example.com:587`."""
    mail_from: Annotated[str, AfterValidator(_sender)] | None = None
    """The sender, such as `Acme <sign-in@example.com>`. Optional on loopback."""
    google_client_id: str | None = None
    """Offers sign-in with Google."""
    google_client_secret: Secret = None
    """That client's secret."""
    google_issuer: ServiceUrl = "https://accounts.google.com"
    """A stand-in for Google, for tests. It can vouch for any email address."""
    login_url: Annotated[str, AfterValidator(_secure_url)] | None = None
    """Your page that hands a login off to authsrv."""
    oidc_issuer: ServiceUrl | None = None
    """Your OpenID provider, in place of a login URL."""
    oidc_client_id: str | None = None
    """authsrv's client at that provider."""
    oidc_client_secret: Secret = None
    """That client's secret."""
    oidc_subject_claim: str = "sub"
    """The claim that is a person's permanent id there, such as `oid` for Microsoft Entra."""
    sign_in_methods: Annotated[frozenset[SignInMethod], BeforeValidator(as_names)] = frozenset()
    """Any of `external`, `email`, `google`, `wallet` and `passkey`, separated by commas."""
    rpc_urls: Annotated[dict[PositiveInt, HttpUrl], BeforeValidator(as_json)] = Field(
        {}, repr=False
    )
    """For smart wallets and the registry: JSON such as `{"8453": "https://rpc.example.com"}`."""
    allow_signup: bool = True
    """If false, only identities that have an account can sign in."""
    require_passkey: bool = False
    """If true, every account needs a passkey to trade. The issuer must have a host name."""

    agents_url: ServiceUrl | None = None
    """Your API that lists and creates agents, and knows their owners."""
    agents_token: Secret = None
    """The bearer token that authsrv sends to it."""
    agent_registry: Annotated[str, AfterValidator(_registry)] | None = None
    """An ERC-721 registry, as `eip155:<chain id>:<contract>`. Its chain needs an RPC URL."""
    allow_agent_creation: bool = True
    """If false, no agent is created at consent, in the portal or by onboarding."""

    service_name: Annotated[str, AfterValidator(one_line)] = "authsrv"
    """Shown on every page and in mail subjects."""
    logo: FilePath | None = None
    """The path of an image file. A square PNG also suits a phone's home screen."""
    accent_color: Annotated[str, AfterValidator(_color)] | None = None
    """A hex colour, such as `#1f5eff`."""
    terms_url: PageUrl | None = None
    """Your terms, linked at the foot of every page."""
    privacy_url: PageUrl | None = None
    """Your privacy policy, linked there too."""
    support_url: PageUrl | None = None
    """Your support page or `mailto:` address, linked there too."""

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        needs = [
            ("google_client_id", "google_client_secret"),
            ("google_client_secret", "google_client_id"),
            ("oidc_issuer", "oidc_client_id"),
            ("oidc_client_id", "oidc_client_secret"),
            ("oidc_client_secret", "oidc_issuer"),
            ("agents_url", "agents_token"),
            ("agents_token", "agents_url"),
        ]
        if not self.on_loopback:
            needs.append(("smtp_url", "mail_from"))
        for given, needed in needs:
            if getattr(self, given) and not getattr(self, needed):
                raise ValueError(f"AUTHSRV_{needed.upper()}: needed with AUTHSRV_{given.upper()}")
        if self.registry_chain and self.registry_chain not in self.rpc_urls:
            raise ValueError("AUTHSRV_RPC_URLS: needs the chain of AUTHSRV_AGENT_REGISTRY")
        if self.require_passkey and not self.offers_passkeys:
            raise ValueError(
                "AUTHSRV_REQUIRE_PASSKEY: browsers refuse passkeys on an IP address. Give"
                " AUTHSRV_ISSUER a host name, such as http://localhost:8000"
            )
        return self

    @model_validator(mode="after")
    def _check_sign_in_methods(self) -> Self:
        if self.login_url and self.oidc_issuer:
            raise ValueError("AUTHSRV_LOGIN_URL: set either this or AUTHSRV_OIDC_ISSUER, not both")
        for method in sorted(self.sign_in_methods):
            if needed := self._lacks(method):
                raise ValueError(f"AUTHSRV_SIGN_IN_METHODS: {method} needs {needed}")
        if self.sign_in_methods == {"passkey"}:
            raise ValueError("AUTHSRV_SIGN_IN_METHODS: add a method that can make an account")
        return self

    def _lacks(self, method: str) -> str | None:
        """Return what is missing before a method can be offered."""
        match method:
            case "email" if not (self.smtp_url or self.on_loopback):
                return "AUTHSRV_SMTP_URL"
            case "google" if not self.google_client_id:
                return "AUTHSRV_GOOGLE_CLIENT_ID"
            case "passkey" if not self.offers_passkeys:
                return "a host name in AUTHSRV_ISSUER"
            case "external" if not (self.login_url or self.oidc_issuer):
                return "AUTHSRV_LOGIN_URL or AUTHSRV_OIDC_ISSUER"
        return None

    def allows(self, method: str) -> bool:
        return not self.sign_in_methods or method in self.sign_in_methods

    def callback_url(self, method: str) -> str:
        """Return where an OpenID provider sends the browser back to."""
        return f"{self.issuer}/login/{method}/callback"

    def offers(self, method: str) -> bool:
        """Whether a sign-in method is both allowed and set up."""
        return self.allows(method) and not self._lacks(method)

    @property
    def offers_passkeys(self) -> bool:
        """Whether the issuer's host is a name. Browsers refuse passkeys on an IP address."""
        return not re.fullmatch(r"[0-9.]+|.*:.*", str(urlsplit(self.issuer).hostname))

    @property
    def registry_chain(self) -> int | None:
        return int(self.agent_registry.split(":")[1]) if self.agent_registry else None

    @property
    def on_loopback(self) -> bool:
        return is_loopback(urlsplit(self.issuer))

    @property
    def on_https(self) -> bool:
        return self.issuer.startswith("https:")

    def resolve_database_url(self) -> str:
        if self.database_url:
            return self.database_url
        folder = self._data_folder()
        for suffix in ("", "-wal", "-shm"):  # a restored backup may be readable by everyone
            with suppress(OSError):
                path = folder / f"authsrv.db{suffix}"
                path.chmod(path.stat().st_mode & 0o700)
        return f"sqlite:///{quote(str(folder))}/authsrv.db"

    def resolve_secret_key(self) -> str:
        if self.secret_key:
            return self.secret_key
        path = self._data_folder() / "secret-key"
        try:
            if not path.exists():
                _write_once(path, secrets.token_urlsafe(32))
            key = path.read_text().strip()
        except OSError as error:
            raise SettingsError(f"AUTHSRV_DATA_DIR: {error.strerror}: {path}") from None
        if len(key) < 32:
            raise SettingsError(
                f"AUTHSRV_SECRET_KEY: {path} holds no key. Delete it for a new one."
            )
        return key

    def _data_folder(self) -> Path:
        """Return the data folder, creating it as private. An existing one keeps its permissions."""
        folder = self.data_dir.expanduser().resolve()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SettingsError(f"AUTHSRV_DATA_DIR: {error.strerror}: {folder}") from None
        return folder


def _write_once(path: Path, text: str) -> None:
    """Create the file atomically unless it exists, so that racing processes read the same text."""
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
        draft.write(text.encode())
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)


def load_settings(port: int = DEFAULT_PORT, **overrides: Any) -> Settings:
    """Read the settings. With no issuer set, it is the loopback address at `port`."""
    try:
        settings = Settings.model_validate(read_variables(Settings.model_fields) | overrides)
    except ValidationError as error:
        fault = error.errors()[0]
        name = f"AUTHSRV_{str(fault['loc'][0]).upper()}: " if fault["loc"] else ""
        raise SettingsError(name + fault["msg"].removeprefix("Value error, ")) from None
    if "issuer" in settings.model_fields_set:
        return settings
    return settings.model_copy(update={"issuer": _issuer(f"http://127.0.0.1:{port}")})
