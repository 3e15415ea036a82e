"""Files that are sent while they are being made."""

from collections.abc import Iterator

from flask import Response

from authsrv.domain.activity.exports import EXPORTS
from authsrv.web.context import db, now


def download(chunks: Iterator[bytes], name: str, mimetype: str) -> Response:
    """`chunks` runs after the request has ended, so it opens its own sessions."""
    stem, _, extension = name.partition(".")
    disposition = f'attachment; filename="{stem}-{now():%Y-%m-%d}.{extension}"'
    # nginx would otherwise read the whole file to disk before it sent any.
    headers = {"Content-Disposition": disposition, "X-Accel-Buffering": "no"}
    return Response(chunks, mimetype=mimetype, headers=headers)


def spend_download(user_id: str) -> None:
    """Count a download against the user's rate limit, and commit."""
    EXPORTS.spend(db(), user_id, now())
    db().commit()
