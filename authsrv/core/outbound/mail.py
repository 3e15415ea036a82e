"""Plain-text mail over SMTP."""

import logging
import re
import smtplib
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from email.message import EmailMessage
from email.utils import formatdate, parseaddr
from urllib.parse import unquote, urlsplit

from authsrv.core.errors import RequestError, Unavailable
from authsrv.core.logs import redact
from authsrv.core.outbound.resilience import Bulkhead
from authsrv.core.secrets import new_id
from authsrv.core.settings import SMTP_PORTS
from authsrv.core.text import CODE_DIGITS, one_line
from authsrv.guard.protocol.addresses import LOOPBACK_HOSTS

log = logging.getLogger(__name__)

_TIMEOUT = 10
# RFC 3463 §3.2 and §3.3, RFC 7505 §4.1: the recipient's mailbox or domain is at fault.
_RECIPIENT_STATUS = re.compile(r"1\.(1|2|3|6|10)|2\.[12]")


class Mailer:
    def __init__(self, url: str, sender: str, domain: str) -> None:
        self._url = urlsplit(url)
        self._sender = sender
        self._domain = domain
        self._bulkhead = Bulkhead()

    def send(self, to: str, subject: str, body: str) -> None:
        """Send a mail for which a request is waiting."""
        with self._bulkhead:
            self.deliver(to, subject, body, new_id("msg"))

    def deliver(self, to: str, subject: str, body: str, message_id: str) -> None:
        """Send a mail. A retry keeps its `message_id`, so that a mailbox can drop a duplicate."""
        message = EmailMessage()
        message["From"] = self._sender
        message["To"] = to
        message["Subject"] = subject
        message["Date"] = formatdate(usegmt=True)
        message["Message-ID"] = f"<{message_id}@{self._domain}>"
        message["Auto-Submitted"] = "auto-generated"
        message.set_content(body, cte="7bit" if body.isascii() else "quoted-printable")
        try:
            with self.connect() as smtp:
                smtp.send_message(message, to_addrs=[to])
        except (OSError, UnicodeError) as error:
            reason = _describe(error, to)
            log.error("Mail was not sent: %s", reason)
            if isinstance(error, smtplib.SMTPRecipientsRefused):
                code, text = error.recipients[to]
                if code >= 500 and _blames_recipient(code, text):
                    advice = "The mail server refused that address. Check it."
                    raise RequestError(advice, cause=reason) from error
            advice = "We could not send the email. Try again in a moment."
            raise Unavailable(advice, cause=reason) from error

    def check_sender(self) -> None:
        """Begin a mail from the sender to itself, and give it up before anything is sent.

        Many servers put off refusing a sender until they are given a recipient.
        """
        address = parseaddr(self._sender)[1]
        with self.connect() as smtp:
            code, text = smtp.mail(address)
            if code < 400:
                code, text = smtp.rcpt(address)
                if code < 400 or _blames_recipient(code, text):  # no-reply@ may have no mailbox
                    return
        raise RequestError(
            f"It refuses mail from AUTHSRV_MAIL_FROM, {address}: {code} {_text(text)}"
        )

    @contextmanager
    def connect(self) -> Iterator[smtplib.SMTP]:
        url = self._url
        host, port = url.hostname or "", url.port or SMTP_PORTS[url.scheme]
        if url.scheme == "smtps":
            tls = ssl.create_default_context()
            smtp: smtplib.SMTP = smtplib.SMTP_SSL(
                host, port, self._domain, timeout=_TIMEOUT, context=tls
            )
        else:
            smtp = smtplib.SMTP(host, port, self._domain, timeout=_TIMEOUT)
        with closing(smtp):
            smtp.ehlo_or_helo_if_needed()
            if url.scheme == "smtp" and (host not in LOOPBACK_HOSTS or smtp.has_extn("starttls")):
                smtp.starttls(context=ssl.create_default_context())
            if url.username:
                smtp.login(unquote(url.username), unquote(url.password or ""))
            yield smtp
            with suppress(OSError):  # the mail is already accepted
                smtp.quit()


def _text(reply: bytes | str) -> str:
    return one_line(reply if isinstance(reply, str) else reply.decode(errors="replace"))


def _blames_recipient(code: int, reply: bytes) -> bool:
    """Return whether a RCPT error is about the recipient, and not our sender, login or relay."""
    text = redact(_text(reply)).lower()
    if re.search(r"\b(sender|from|relaying|authenticat\w+)\b", text):
        return False
    if status := re.match(r"#?[45]\.(\d+\.\d+)", text):
        return bool(_RECIPIENT_STATUS.fullmatch(status[1]))
    return code in (501, 550) and "relay" not in text


def _describe(error: Exception, to: str) -> str:
    """Return the error's type and the server's reply, without the recipient or a sign-in code."""
    reply: bytes | str
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        code, reply = error.recipients[to]
    elif isinstance(error, smtplib.SMTPSenderRefused | smtplib.SMTPDataError):
        code, reply = error.smtp_code, error.smtp_error
    else:  # other replies may quote the login
        return type(error).__name__
    private = rf"(?i)(?<!\w)({re.escape(to.rpartition('@')[0])}|\d{{{CODE_DIGITS}}})(?!\w)"
    text = re.sub(private, "…", redact(_text(reply)))
    return f"{type(error).__name__} {code} {text}"
