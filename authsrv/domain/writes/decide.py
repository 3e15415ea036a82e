"""Deciding whether a write runs.

All of an agent's writes are decided under the lock on its ownership, so the check against its
limits and the reservation are one step, on every node.
"""

import json
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from authsrv.core.db.engine import any_row
from authsrv.core.errors import TooMany
from authsrv.core.events import Actor, EventKind
from authsrv.core.node import Node
from authsrv.core.secrets import derived_secret, digest, new_id
from authsrv.domain.connections.models import Credential
from authsrv.domain.connections.validation import find_bearer, require_owner
from authsrv.domain.outbox.notify import announce_request
from authsrv.domain.resources.models import Confirm
from authsrv.domain.writes import attempts, ledger, limit_notices, payees, queries, replies
from authsrv.domain.writes.approvals import note_refusal
from authsrv.domain.writes.models import WriteAttempt, WriteRow, WriteState
from authsrv.domain.writes.permissions import (
    OverLimit,
    WritePermissions,
    check_connection,
    check_write,
    lock_permissions,
)
from authsrv.domain.writes.states import LIFETIME, OPEN, Move, is_open, move, record_write, state_of
from authsrv.domain.writes.waiting import owner_was_not_told
from authsrv.domain.writes.write_request import WriteRequest
from authsrv.guard.protocol.decisions import Decision, Refused, Run
from authsrv.guard.protocol.exact_json import encode

CONFIRMED_WITHIN = timedelta(minutes=1)
RECHECK_AFTER = timedelta(seconds=50)  # early, so that the answer outlasts a wait for the locks
DRIFT = Decimal("1.01")  # a confirmation covers the amount that was shown, times this
MAX_WAITING = 200
NOTIFY_WITHIN = timedelta(seconds=3)  # or else a waiting call returns, to give its app the link
REFUSED_FOR = timedelta(minutes=1)  # after a rejection, so that a model cannot nag its owner


def decide(
    node: Node, db: Session, resource_id: str, call: WriteRequest, confirmed_within: timedelta
) -> Decision:
    """Decide whether a write runs. Raise `Unconfirmed` if its owner's last check is too old."""
    permissions = lock_permissions(db, resource_id, call.token)
    now = node.clock()  # a confirmation can expire while this waits for the locks
    # The token is read under those locks, so no revocation can come before our commit.
    if not (permissions and (context := find_bearer(db, call.token, resource_id, now))):
        return replies.INVALID_TOKEN
    require_owner(node, context, confirmed_within, now)
    if call.waited and attempts.was_cancelled(db, context.connection_id, call.waited, now):
        return replies.CANCELLED
    draft = _draft(permissions, call, now)
    decider = _Decider(node, db, permissions, call, draft, now)
    decision = decider.decide()
    if isinstance(decision, Refused):
        why = {"code": decision.code, "reason": replies.for_owner(decision)}
        step_of = decider.refused_id
        record_write(db, EventKind.WRITE_REFUSED, Actor.APP, draft, now, step_of=step_of, **why)
    if isinstance(decision, OverLimit):
        limit_notices.write_refused(node, db, permissions, decision)
    return decision


@dataclass
class _Decider:
    node: Node
    db: Session
    permissions: WritePermissions
    call: WriteRequest
    draft: WriteRow  # the call as a new row, stored only if no open request matches it
    now: datetime
    refused_id: str | None = None  # the stored request that a refusal is a step of

    def decide(self) -> Decision:
        call, draft = self.call, self.draft
        if attempt := self._attempt(call.attempt_id):  # our reply to it was lost
            return self._repeat(attempt)
        if call.continues:  # the tool asked the client for input, and this call brings it
            return self._continue(self._attempt(call.continues))

        presented = None
        if token := call.confirmation_token:
            presented = self.db.scalar(
                select(WriteRow).where(WriteRow.token_digest == digest(token))
            )
            if presented is None or not self._is_this_call(presented):
                return replies.WRONG_CONFIRMATION
            if presented.state in (WriteState.REJECTED, WriteState.CANCELLED):
                self.refused_id = presented.id
            draft.origin_id = presented.origin_id
            draft.idempotency_key = call.idempotency_key or presented.idempotency_key
        if first := self._started_already():
            same = self._is_this_call(first)
            return replies.already_ran(first, self.now) if same else replies.REUSED_KEY
        if presented and self._any_renewal_rejected(presented):
            return replies.REJECTED

        allowed = check_write(self.db, self.permissions, call, self._tally, self.now)
        if isinstance(allowed, Refused):
            twins = self._twins
            approved_id = note_refusal(self.db, draft.connection_id, allowed, self.now, twins)
            self.refused_id = approved_id or self.refused_id
            return allowed
        draft.confirm, draft.over_limit = allowed.confirm, allowed.over_limit
        if self._names_new_payee() or self._was_rejected_while_new():
            draft.confirm = Confirm.SITE
        elif draft.confirm is Confirm.NEVER and not (presented or self._was_asked_about()):
            return self._start(draft)
        elif allowed.small and not self._may_be_unwanted():
            draft.confirm = Confirm.NEVER
        return self._start_or_ask(presented)

    @cached_property
    def _tally(self) -> ledger.Tally:
        return ledger.tally(self.db, self.permissions, self.now)

    @property
    def _twins(self) -> ColumnElement[bool]:
        return queries.twins_of(self.draft, *self.call.fingerprints)

    def _names_new_payee(self) -> bool:
        return payees.any_new(self.db, self.draft, self.permissions.resource_id)

    def _was_rejected_while_new(self) -> bool:
        """Trusting a payee must not let a payment to it run unasked that the owner has rejected."""
        is_unattended = self.draft.payees and self.draft.confirm is Confirm.NEVER
        return bool(is_unattended and queries.last_rejection(self.db, self._twins, self.now))

    def _was_asked_about(self) -> bool:
        """Return whether this call has a request from when its payee was new. Only one may run."""
        return bool(self.draft.payees) and any_row(self.db, self._twins, is_open(self.now))

    def _may_be_unwanted(self) -> bool:
        """Return whether this call was just rejected, or may repeat one whose reply was lost."""
        if queries.last_rejection(self.db, self._twins, self.now):
            return True
        # A program marks a new write with a new idempotency key. A model cannot be trusted to.
        if self.draft.idempotency_key and self.permissions.credential is Credential.KEY:
            return False
        return queries.recent_twin(self.db, self._twins, self.now) is not None

    def _repeat(self, attempt: WriteAttempt) -> Decision:
        if (write := self._write_of(attempt)) is None:
            return replies.WRONG_ATTEMPT
        return self._why_not_resume(write, attempt) or self._run(write)

    def _continue(self, earlier: WriteAttempt | None) -> Decision:
        if earlier is None or (write := self._write_of(earlier)) is None:
            return replies.WRONG_CONTINUATION
        if decision := self._why_not_resume(write, earlier):
            return decision
        if self._costs_more_than(write):
            return replies.WRONG_CONTINUATION
        return self._run(write) if self._claim(write) else replies.WRONG_ATTEMPT

    def _write_of(self, attempt: WriteAttempt) -> WriteRow | None:
        """Return the write that an attempt started, unless it is void or was for another call."""
        write = self.db.get(WriteRow, attempt.write_id) if attempt.write_id else None
        return write if write and self._is_this_call(write) else None

    def _why_not_resume(self, write: WriteRow, attempt: WriteAttempt) -> Decision | None:
        if write.attempt_id != attempt.id or state_of(write, self.now) is not WriteState.RUNNING:
            return replies.already_ran(write, self.now)
        if self._names_new_payee() and not write.approved_at:
            return replies.PAYEE_REMOVED
        return check_connection(self.permissions, self.call)

    def _start_or_ask(self, presented: WriteRow | None) -> Decision:
        """Start the write if its approval request is confirmed. Otherwise open or repeat one."""
        draft = self.draft
        waiting = queries.open_requests(self.db, draft.connection_id, self.now)
        matching = [write for write in waiting if self._is_same_write(write)]
        # At most one matches, unless a write was released after its call had been repeated.
        matching.sort(key=lambda write: (write.approved_at is None, write is not presented))
        request = next(filter(self._is_covered_by, matching), draft)
        if request is draft:
            rejected_at = queries.last_rejection(self.db, self._twins, self.now)
            if rejected_at and self.now - rejected_at < REFUSED_FOR:
                return replies.REJECTED
            if len(waiting) - len(matching) >= MAX_WAITING:
                raise TooMany("Too many writes are waiting to be confirmed. Nothing ran.", 60)
            draft.origin_id = matching[0].origin_id if matching else draft.origin_id
        for write in matching:
            if write is not request:
                move(self.db, write, Move.SUPERSEDED, Actor.APP, self.now)
                write.origin_id = request.origin_id
        if presented:
            presented.origin_id = request.origin_id

        said_yes_in_chat = request is presented and request.confirm is Confirm.CHAT
        if request.approved_at or said_yes_in_chat or request.confirm is Confirm.NEVER:
            return self._start(request)
        # Derived, so that a repeat can be given the same token although only its digest is stored.
        token = derived_secret("ct", self.node.secret_key.encode(), request.id)
        if request is presented:
            token = self.call.confirmation_token or token
        request.token_digest = digest(token)
        earlier = queries.recent_twin(self.db, self._twins, self.now)
        issuer = self.node.settings.issuer
        reply = replies.confirmation_required(request, token, earlier, issuer, self.now)
        owner_knows = self._open(draft) if request is draft else True
        if owner_was_not_told(request, self.now):
            owner_knows, request.notify_by = False, None
        if (can_wait := self.call.can_wait) and request.confirm is Confirm.SITE:
            # A call that may be the retry of a lost one must hear of the first at once.
            may_be_retry = request is draft and earlier is not None
            reply.wait = not may_be_retry and (owner_knows or can_wait == "always")
            if reply.wait and request is draft and can_wait == "if_owner_knows":
                request.notify_by = self.now + NOTIFY_WITHIN
        return reply

    def _open(self, request: WriteRow) -> bool:
        """Store a new request, and return whether the owner's devices are told of it."""
        db, confirm = self.db, request.confirm
        db.add(request)
        record_write(db, EventKind.WRITE_ASKED, Actor.APP, request, self.now, confirm=confirm)
        return confirm is Confirm.SITE and announce_request(self.node, db, request.user_id)

    def _start(self, write: WriteRow) -> Decision:
        if not self._claim(write):
            return replies.WRONG_ATTEMPT
        write.amount, write.idempotency_key = self.draft.amount, self.draft.idempotency_key
        ledger.count(self.db, write, self._tally, self.now)
        move(self.db, write, Move.STARTED, Actor.APP, self.now)
        self.db.add(write)
        limit_notices.write_started(self.node, self.db, self.permissions, self._tally, write.amount)
        return self._run(write)

    def _run(self, write: WriteRow) -> Run:
        """If this call is spelled another way, tell the server what the owner saw."""
        # Release 0.2 stored some numbers as text. Its requests match only their own spelling.
        as_seen = self.call.meaning and write.fingerprint == self.draft.fingerprint
        respelled = as_seen and write.arguments != self.draft.arguments
        return Run(write_id=write.id, arguments=write.arguments if respelled else None)

    def _claim(self, write: WriteRow) -> bool:
        return attempts.claim(
            self.db, write, self.permissions.resource_id, self.call.attempt_id, self.now
        )

    def _attempt(self, attempt_id: str | None) -> WriteAttempt | None:
        resource_id = self.permissions.resource_id
        return attempts.find(self.db, resource_id, attempt_id) if attempt_id else None

    def _started_already(self) -> WriteRow | None:
        draft, first = self.draft, None
        if draft.origin_id != draft.id:
            same_request = WriteRow.origin_id == draft.origin_id
            first = queries.find_started(self.db, draft.connection_id, same_request)
        if first is None and draft.idempotency_key:
            same_key = WriteRow.idempotency_key == draft.idempotency_key
            first = queries.find_started(self.db, draft.connection_id, same_key)
        return first

    def _any_renewal_rejected(self, request: WriteRow) -> bool:
        if state_of(request, self.now) in OPEN:  # rejecting a renewal would have closed it too
            return False
        renewals = WriteRow.origin_id == request.origin_id
        return queries.was_rejected(self.db, self._twins & renewals)

    def _is_this_call(self, write: WriteRow) -> bool:
        draft = self.draft
        if write.connection_id != draft.connection_id:
            return False
        if write.fingerprint != draft.fingerprint:
            return write.fingerprint in self.call.fingerprints  # if release 0.2 stored it
        # A server that sends no `meaning` runs its own arguments, so they must be those shown.
        shown, sent = (json.loads(each.arguments, parse_float=str) for each in (write, draft))
        return bool(self.call.meaning) or shown == sent

    def _is_same_write(self, write: WriteRow) -> bool:
        """Return whether an open approval request is for the same intended write as this call."""
        return write.origin_id == self.draft.origin_id or (
            self._is_this_call(write) and write.idempotency_key == self.draft.idempotency_key
        )

    def _is_covered_by(self, request: WriteRow) -> bool:
        """Return whether the request that the owner was shown still describes this call."""
        too_weak = self.draft.confirm is Confirm.SITE and request.confirm is not Confirm.SITE
        unwarned = self.draft.over_limit and not request.over_limit
        # The owner has trusted its payee since, so the call need not wait for an answer any longer.
        needless = (
            request.payees and self.draft.confirm is Confirm.NEVER and not request.approved_at
        )
        return not (too_weak or unwarned or needless or self._costs_more_than(request))

    def _costs_more_than(self, write: WriteRow) -> bool:
        amount = self.call.amount_usd
        return write.amount is not None and (amount is None or amount > write.amount * DRIFT)


def _draft(permissions: WritePermissions, call: WriteRequest, now: datetime) -> WriteRow:
    write_id = new_id("wrt")
    return WriteRow(
        id=write_id,
        origin_id=write_id,
        connection_id=permissions.connection_id,
        user_id=permissions.user_id,
        agent_id=permissions.agent_id,
        tool=call.name,
        arguments=encode(call.arguments).decode(),
        argument_keys={"declared": call.declared, "filled": call.filled},
        fingerprint=call.fingerprints[0],
        summary=call.summary,
        payees=call.payee or None,
        amount=call.amount_usd,
        exit=call.exit,
        idempotency_key=call.idempotency_key,
        state=WriteState.PENDING,
        created_at=now,
        expires_at=now + LIFETIME,
    )
