"""What templates may use, and the operator's colour and logo."""

import shlex
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial

from flask import Blueprint, Flask, Response, abort, send_file
from jinja2 import StrictUndefined

from authsrv.core.secrets import new_id
from authsrv.core.settings import Settings
from authsrv.core.text import CODE_DIGITS, MAX_NAME, amount_text, counted
from authsrv.domain.accounts import challenges
from authsrv.domain.accounts.sessions import in_sentence
from authsrv.domain.agents.models import PERIODS
from authsrv.domain.clients.registration import is_on_device
from authsrv.domain.connections import limit_fields
from authsrv.domain.connections.limits import NO_LIMITS, find_agent_limits
from authsrv.domain.connections.search import is_unused
from authsrv.domain.keys.minting import BOOTSTRAP_MINUTES
from authsrv.domain.passkeys import WAITING_HOURS
from authsrv.domain.resources.resources import paused_resources
from authsrv.domain.writes.states import can_be_settled
from authsrv.guard.protocol.write_fields import MAX_LINE, dollars
from authsrv.web.context import db, node, now
from authsrv.web.forms import typed
from authsrv.web.portal.agent_names import (
    AgentIdConverter,
    agent_choices,
    agent_label,
    namesake_tags,
)
from authsrv.web.portal.paging import page_url
from authsrv.web.session import me, public, signed_in

blueprint = Blueprint("brand", __name__)


def install(app: Flask, settings: Settings) -> None:
    jinja = app.jinja_env
    jinja.undefined, jinja.trim_blocks, jinja.lstrip_blocks = StrictUndefined, True, True
    jinja.globals.update(
        settings=settings,
        me=me,
        signed_in=signed_in,
        typed=typed,
        now=now,
        new_id=new_id,
        page_url=page_url,
        agent_label=agent_label,
        agent_choices=agent_choices,
        namesake_tags=namesake_tags,
        axis_top=axis_top,
        periods=PERIODS,
        find_agent_limits=lambda agent_ids: find_agent_limits(db(), agent_ids),
        paused_resources=lambda: paused_resources(db()),
        BOOTSTRAP_MINUTES=BOOTSTRAP_MINUTES,
        CHALLENGE_MINUTES=challenges.MINUTES,
        CODE_DIGITS=CODE_DIGITS,
        MAX_LINE=MAX_LINE,
        MAX_NAME=MAX_NAME,
        WAITING_HOURS=WAITING_HOURS,
    )
    jinja.filters.update(
        relative=relative,
        dollars=dollars,
        amount_text=amount_text,
        last_day=limit_fields.last_day,
        last_day_in_words=limit_fields.last_day_in_words,
        roughly=roughly,
        in_sentence=in_sentence,
        in_words=limit_fields.in_words,
        describe=partial(limit_fields.limit_changes, NO_LIMITS),
        short=short,
        shell=shlex.quote,
    )
    jinja.tests.update(
        on_device=is_on_device,
        about_trading=lambda resource: resource.is_about_trading,
        able_to_write=lambda connection: connection.writes and connection.allowed_tools != [],
        in_doubt=lambda write: can_be_settled(write, now()),
        unused=lambda connection: is_unused(connection, now()),
    )
    app.url_map.converters["agent"] = AgentIdConverter
    app.register_blueprint(blueprint)


def relative(moment: datetime) -> str:
    seconds = (now() - moment).total_seconds()
    if abs(seconds) >= 30 * 86400:
        return f"on {moment.day} {moment:%B %Y}"
    for unit, size in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if count := int(abs(seconds) // size):
            return f"{counted(count, unit)} ago" if seconds > 0 else f"in {counted(count, unit)}"
    return "just now" if seconds > -5 else "in under a minute"


def roughly(last_used: datetime) -> str:
    """Say when a connection was last used. That is recorded only every ten minutes or so."""
    if now() - last_used < timedelta(hours=1):
        return "in the last hour"
    return f"about {text}" if (text := relative(last_used)).endswith("ago") else text


def axis_top(highest: Decimal) -> Decimal:
    """Return a round amount for the top of a chart, whose half is round too."""
    power = Decimal(10) ** max(highest.adjusted(), 0)
    return next(step * power for step in (1, 2, 3, 4, 5, 6, 8, 10) if step * power >= highest)


def short(label: str) -> str:
    """A wallet's address, as wallets show it."""
    return f"{label[:6]}…{label[-4:]}" if label.startswith("0x") and "@" not in label else label


@blueprint.get("/brand.css")
@public
def stylesheet() -> Response:
    accent = node().settings.accent_color or abort(404)
    channels = (int(accent[at : at + 2], 16) / 255 for at in (1, 3, 5))
    red, green, blue = (
        c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels
    )
    luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    # At 0.179 black and white have the same contrast, 4.58 to 1 (WCAG 2 §1.4.3).
    text = "#000" if luminance > 0.179 else "#fff"
    css = f":root {{ --accent: {accent}; --on-accent: {text}; }}\n"
    # A button that is nearly the colour of its page swaps colours with its text.
    if not 0.03 < luminance < 0.85:
        scheme = "dark" if text == "#fff" else "light"
        swapped = f":root {{ --accent: {text}; --on-accent: {accent}; }}"
        css += f"@media (prefers-color-scheme: {scheme}) {{ {swapped} }}\n"
    return Response(css, mimetype="text/css")


@blueprint.get("/logo")
@public
def logo() -> Response:
    return send_file((node().settings.logo or abort(404)).resolve(), max_age=3600)
