"""Random histories over HTTP, each reply compared with a model of docs/reference/writes.md.

The model imports nothing of authsrv. It predicts the exact answer, so a write that the rules
forbid fails the test, and so does one that they allow and authsrv refuses.
"""

import secrets
from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.support.writes import ASK, OVER, Trader, verdict

MINUTE, DAY = 60, 86400
WAYS = ["site", "chat", "never"]
TOOLS = ["place_order", "withdraw"]
NO_LIMIT = 10**9
DRIFT = Fraction(101, 100)


@dataclass(eq=False)
class Link:
    trader: Trader
    way: str
    most: int
    tools: set
    ask_above: int = 0
    is_key: bool = False
    trades: bool = True
    ended: bool = False


@dataclass(eq=False)
class Request:
    """What the owner was asked, or a write that ran unasked."""

    link: Link
    call: dict
    key: str | None
    amount: Fraction | None
    way: str
    until: int
    warned: bool  # that it is over the daily limit
    family: object = field(default_factory=object)  # shared with its renewals
    reply: dict | None = None
    approved: bool = False
    rejected: int | None = None
    started: int | None = None
    counted: Fraction = 0
    outcome: str | None = None


@dataclass
class Rules:
    now: int = 0
    daily: int = NO_LIMIT
    requests: list = field(default_factory=list)

    def started(self, link=None):
        return [r for r in self.requests if r.started is not None and link in (None, r.link)]

    def is_open(self, request):
        return request.started is None and self.now < request.until

    def left(self, owner):
        recent = (r for r in self.started() if self.now - r.started < DAY)
        counted = (r for r in recent if r.link.trader.owner is owner and r.outcome != "not_run")
        return max(0, self.daily - sum(r.counted for r in counted))

    def refusal(self, link, call, key, amount, shown):
        if link.ended:
            return "INVALID_TOKEN"
        if shown and (shown.link is not link or not same(shown.call, call)):
            return "CONFIRMATION_INVALID"
        if shown and any(r.family is shown.family for r in self.started(link)):
            return "ALREADY_RAN"
        for first in self.started(link):
            if key and first.key == key:
                return "ALREADY_RAN" if same(first.call, call) else "IDEMPOTENCY_KEY_REUSED"
        if shown and any(
            r.rejected is not None and r.family is shown.family for r in self.requests
        ):
            return "CONFIRMATION_REJECTED"
        if not link.trades:
            return "INSUFFICIENT_SCOPE"
        if call["tool"] not in link.tools or (amount or 0) > link.most:
            return "POLICY_BLOCKED"
        return OVER if (amount or 0) > self.left(link.trader.owner) and not call["exit"] else None

    def decide(self, link, call, amount, shown):
        """A refusal's code, "run", "waiting" or a new request's way; and the request concerned."""
        key = call["idempotency_key"] or (shown and shown.key)
        if code := self.refusal(link, call, key, amount, shown):
            return code, None
        over = (amount or 0) > self.left(link.trader.owner)
        way = "site" if over or amount is None else link.way
        alike = [r for r in self.requests if r.link is link and same(r.call, call)]
        since_no = min([DAY, *(self.now - r.rejected for r in alike if r.rejected is not None)])
        since_run = min([DAY, *(self.now - r.started for r in alike if r.started is not None)])
        repeats = since_run < 10 * MINUTE and not (key and link.is_key)
        small = link.ask_above and not over and amount is not None and amount <= link.ask_above
        if small and since_no >= 10 * MINUTE and not repeats:
            way = "never"

        def is_twin(r):
            merges = link.way != "never" and same(r.call, call) and r.key == key
            return r.link is link and (merges or (shown and r.family is shown.family))

        def covers(r):
            priced_alike = r.amount is None or (amount is not None and amount <= r.amount * DRIFT)
            return priced_alike and (r.warned or not over) and (way != "site" or r.way == "site")

        twins = [r for r in self.requests if self.is_open(r) and is_twin(r)]
        twins.sort(key=lambda r: (not r.approved, r is not shown, -r.until))
        if new := (request := next(filter(covers, twins), None)) is None:
            if since_no < MINUTE and (shown or way != "never"):
                return "CONFIRMATION_REJECTED", None
            request = Request(link, call, key, amount, way, self.now + 10 * MINUTE, over)
            request.family = (twins or [shown or request])[0].family
            self.requests.append(request)
        for other in twins:
            if other is not request:
                other.until, other.family = self.now, request.family
        if shown:
            shown.family = request.family
        if request.approved or request.way == "never" or (request is shown and shown.way == "chat"):
            request.started, request.counted, request.key = self.now, amount or 0, key
            return "run", request
        return way if new else "waiting", request


def same(one, other):
    return (one["tool"], one["arguments"]) == (other["tool"], other["arguments"])


class History(RuleBasedStateMachine):
    """Two people and one agent.

    One rule draws the next step by weight. With a rule for each, Hypothesis switches some off
    for a whole history and favours its first choices, and few approved writes ever run.
    """

    def __init__(self, site, app, people, seen, restart):
        super().__init__()
        self.site, self.app, self.people, self.seen = site, app, people, seen
        self.rules, self.links, self.tabs, self.restart = Rules(), [], [], restart
        self.other_daily = NO_LIMIT  # an owner who gets the agent back finds their old limit
        self.agent = {"agent_id": "new", "agent_name": "Atlas"}
        self.signed_in, self.refresh = dict.fromkeys(people, 0), {}

    @initialize(dice=st.randoms(use_true_random=True))
    def begin(self, dice):
        self.dice, self.pick = dice, dice.choice
        self.connect()

    @rule()
    def step(self):
        weights = {
            self.write: 22,
            self.retry: 30,
            self.answer: 12,
            self.report: 8,
            self.change: 12,
            self.replace: 4,
            self.wait: 9,
            self.connect: 3 if any(not link.ended for link in self.links) else 100,
            self.revoke: 1.5,
            self.transfer: 1.5,
        }
        self.dice.choices([*weights], [*weights.values()])[0]()

    @property
    def owner(self):
        return self.people[0]

    @property
    def questions(self):
        return [request for request in self.rules.requests if request.way != "never"]

    def fresh(self):
        return self.rules.now - self.signed_in[self.owner] < 10 * MINUTE

    def recent(self, things):
        return self.pick(things[-self.pick([1, 1, 2, 4]) :]) if things else None

    def some_link(self):
        live = [link for link in self.links if not link.ended]
        return self.pick(live if live and self.dice.random() < 0.9 else self.links)

    def connect(self):
        if not self.fresh():
            self.owner.sign_in()
            self.signed_in[self.owner] = self.rules.now
        way, most = self.pick(WAYS), self.pick([NO_LIMIT, NO_LIMIT, 40])
        form = {"confirm": way, "write_limit": most, "scope": "mcp:trade", **self.agent}
        form["ask_above"] = self.pick([0, 0, 20])
        if self.rules.daily == NO_LIMIT:
            form["daily_limit"] = self.rules.daily = self.pick([60, 100])
        if is_key := way == "never" or self.pick([True, False]):
            trader = Trader.with_key(self.owner, **form)
        else:
            got = self.app.connect(self.owner, **form)
            trader = Trader(self.owner, self.site.resource, got.access, got.id, got.agent_id)
            self.refresh[got.id] = got.refresh
        self.agent = {"agent_id": trader.agent_id}
        self.links.append(Link(trader, way, most, set(TOOLS), form["ask_above"], is_key))

    def write(self):
        link = self.some_link()
        call = {
            "tool": self.pick(TOOLS),
            "arguments": {"n": self.pick([1, 2])},
            "exit": self.dice.random() < 0.25,
            "idempotency_key": self.pick([None, None, None, "a", "b"]),
        }
        amount = self.pick([0, 10, 20, 40, 41, 50, None, min(self.rules.left(self.owner), 100)])
        asked = self.send(link, call, amount)
        if asked and self.pick([True, False]):
            self.answer()

    def retry(self):
        unrun = [q for q in self.questions if q.started is None and not q.link.ended]
        if not (shown := self.recent(self.pick([unrun] * 4 + [self.questions]))):
            return
        link, call, amount = shown.link, shown.call, shown.amount
        match self.pick([*"-----+++", "link", "arguments", "amount", *["no token"] * 4]):
            case "+" if amount is not None:
                amount = Fraction(int(amount * self.pick([101, 102, 102, 90])), 100)
            case "link":
                link = self.some_link()
            case "arguments":
                call = {**call, "arguments": {"n": 3}}
            case "amount":
                amount = 30 if amount is None else None
            case "no token":
                shown = None
        self.send(link, call, amount, shown)

    def send(self, link, call, amount, shown=None):
        expected, request = self.rules.decide(link, call, amount, shown)
        ask = partial(
            link.trader.ask,
            None if amount is None else f"{float(amount):.2f}",
            confirmation_token=shown and shown.reply["confirmation_token"],
            attempt_id=secrets.token_hex(),
            **call,
        )
        got = verdict(reply := ask())
        if got == ASK:
            got = "waiting" if request and request.reply else reply["confirm"]
        assert got == expected, (link, call, amount, shown, self.rules.now, reply)
        self.seen[got] += 1
        self.seen[f"{got} {'with' if shown else 'without'} a token, {request and request.way}"] += 1
        self.seen["small"] += got == "run" and request.way == "never" != link.way
        if got == OVER:
            assert Fraction(reply["remaining_usd"]) == self.rules.left(self.owner)
        if request:
            request.reply = request.reply or reply
            assert reply["write_id"] == request.reply["write_id"]
        if got == "run" and self.dice.random() < 0.3:
            self.lose_the_reply(request, ask)
        return got in WAYS

    def lose_the_reply(self, request, ask):
        """The MCP server asks again or gives up, perhaps after authsrv has been restarted."""
        if self.dice.random() < 0.3:
            self.restart()
            self.seen["restarted"] += 1
        if self.pick([True, False]):
            assert ask() == {"status": "run", "write_id": request.reply["write_id"]}
            self.seen["asked again"] += 1
            return
        assert request.link.trader.undispatched(ask.keywords["attempt_id"]).status_code == 204
        assert verdict(ask()) == "ATTEMPT_INVALID"
        request.started = None
        if request.way == "never":
            self.rules.requests.remove(request)
        self.seen["released"] += 1

    def answer(self):
        if not (question := self.recent([q for q in self.questions if q.way == "site"])):
            return
        trader, decision = question.link.trader, self.pick(["allow"] * 3 + ["deny"])
        person = trader.owner if self.dice.random() < 0.9 else self.pick(self.people)
        person.post(f"/approvals/{question.reply['write_id']}", decision=decision)
        family = [r for r in self.rules.requests if r.family is question.family]
        if person is not trader.owner or any(r.started is not None for r in family):
            return
        if decision == "deny":
            for request in question, *filter(self.rules.is_open, family):
                if request.rejected is None:
                    request.rejected, request.until = self.rules.now, self.rules.now
        elif not question.approved and self.rules.is_open(question):
            question.approved, question.until = True, self.rules.now + 10 * MINUTE

    def report(self):
        if (link := self.some_link()).way == "never":  # so that a release has writes on each side
            for amount in 1, 2, 3:
                self.probe(link, amount, TOOLS[0])
        if write := self.recent(self.rules.started()[: self.pick([None, -1])]):
            outcome = self.pick(["succeeded", "failed", "not_run", "not_run"])
            write.link.trader.report(write.reply, outcome)
            write.outcome = write.outcome or outcome
            self.probe(link, self.rules.left(self.owner) + 1, TOOLS[0])

    def replace(self):
        """Connect the app again in place of its newest connection, and type no limit."""
        apps = [link for link in self.links if link.trader.id in self.refresh and not link.ended]
        if not apps or not self.fresh():
            return
        old = self.pick(apps)
        got = self.app.connect(self.owner, scope="mcp:trade", replace=old.trader.id, **self.agent)
        trader = Trader(self.owner, self.site.resource, got.access, got.id, got.agent_id)
        self.refresh[got.id], old.ended = got.refresh, True
        self.links.append(Link(trader, "site", old.most, old.tools))
        self.seen["replaced with limits"] += old.most != NO_LIMIT or len(old.tools) == 1

    def limits_of(self, link):
        limits = {"confirm": link.way, "write_limit": link.most, "daily_limit": self.rules.daily}
        return {**limits, "tools": sorted(link.tools), "ask_above": link.ask_above}

    def change(self):
        """Open a connection's page in one more tab, then change one field in any open tab."""
        if (link := self.some_link()).ended:
            return
        if not link.trades or self.dice.random() < 0.1:
            link.trader.post("scope", scope="mcp:read" if link.trades else "mcp:trade")
            link.trades = not link.trades and self.fresh()
            return
        form = self.owner.form(link.trader.page(), "Save")
        self.tabs.append((link, form, self.limits_of(link)))
        link, form, shown = self.recent([t for t in self.tabs if t[0].trades and not t[0].ended])
        choices = {
            "confirm": WAYS[:2] if link.trader.id in self.refresh else WAYS,
            "write_limit": [20, 40, NO_LIMIT],
            "daily_limit": [50, 100, 200],
            "tools": [TOOLS, TOOLS[:1]],
            "ask_above": [0, 10, 40],
        }
        name, now = self.pick([*choices]), self.limits_of(link)
        new = self.pick(choices[name])
        typed = {**shown, name: new}
        allow = "all" if typed["tools"] == TOOLS else "some"
        form.submit(**typed, allow=allow, csrf_token=self.owner.csrf())

        self.seen["saved in an old tab"] += shown != now
        size = {"confirm": WAYS.index, "tools": len}.get(name, int)
        if shown[name] == now[name] and (self.fresh() or size(new) < size(now[name])):
            link.way, link.most, self.rules.daily, tools, link.ask_above = (
                now | {name: new}
            ).values()
            link.tools = set(tools)
        # Amounts and tools that are just too much show the limits that are now in force.
        for amount, tool in (link.most + 1, TOOLS[0]), (self.rules.daily + 1, TOOLS[1]):
            self.probe(link, amount, tool)

    def probe(self, link, amount, tool):
        call = {"tool": tool, "arguments": {"n": 0}, "exit": False, "idempotency_key": None}
        self.send(link, call, min(amount, NO_LIMIT))

    def wait(self):
        seconds = self.pick([1, 5 * MINUTE, 10 * MINUTE - 1, 10 * MINUTE, DAY // 2, DAY])
        self.site.clock.advance(seconds=seconds)
        self.rules.now += seconds
        for link in self.links:
            if link.trader.id in self.refresh and not link.ended:
                tokens = self.app.refresh(self.refresh[link.trader.id]).json()
                link.trader.token = tokens["access_token"]
                self.refresh[link.trader.id] = tokens["refresh_token"]

    def revoke(self):
        link = self.some_link()
        link.trader.post("revoke")
        self.seen["revoked"] += not link.ended
        link.ended = True

    def transfer(self):
        self.people.reverse()
        to = f"email:{self.owner.email}"
        assert self.site.cli("agent", "transfer", self.agent["agent_id"], "--to", to).exit_code == 0
        self.rules.daily, self.other_daily = self.other_daily, self.rules.daily
        self.seen["transferred"] += 1
        for link in self.links:
            link.ended = True


def test_no_history_runs_a_write_that_the_rules_forbid(site, app, make_site):
    seen = Counter()

    def restart():
        """From now on another node answers, which shares only the database and the settings."""
        site.flask.wsgi_app = make_site(clock=site.clock, issuer=site.issuer).flask.wsgi_app

    def history():
        site.clock.advance(days=1)  # past the limits on sign-in codes
        people = [site.sign_in(f"{name}@example.com") for name in ("ada", "bob")]
        return History(site, app, people, seen, restart)

    seeded = settings(
        derandomize=True,
        database=None,
        max_examples=8,
        stateful_step_count=120,
        phases=[Phase.generate],
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(history, settings=seeded)

    reached = [
        *("run with a token, site", "run with a token, chat", "run without a token, never"),
        *("run without a token, site", "waiting without a token, chat", "site with a token, site"),
        *("waiting with a token, site", "asked again", "released", "restarted"),
        *("saved in an old tab", "replaced with limits", "small"),
        *(OVER, "POLICY_BLOCKED", "INSUFFICIENT_SCOPE", "ALREADY_RAN", "IDEMPOTENCY_KEY_REUSED"),
        *("CONFIRMATION_INVALID", "CONFIRMATION_REJECTED"),
        *("revoked", "transferred", "INVALID_TOKEN"),
    ]
    assert [name for name in reached if not seen[name]] == [], seen
