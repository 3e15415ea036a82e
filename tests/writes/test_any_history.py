"""Random histories over HTTP, each answer compared with a model written from docs/writes.md.

The model imports nothing of authsrv. It predicts the exact answer, so a write that the rules
forbid fails the test, and so does one that they allow and authsrv refuses.
"""

from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.support.writes import ASK, OVER, Trader, verdict

MINUTE, DAY = 60, 86400
WAYS = ["site", "chat", "never"]
TOOLS = ["place_order", "withdraw"]
NO_LIMIT = 10**9


@dataclass
class Link:
    trader: Trader
    way: str
    most: int
    tools: set
    trades: bool = True
    ended: bool = False


@dataclass
class Question:
    link: Link
    call: dict
    reply: dict
    amount: Fraction | None
    way: str
    until: int
    family: set  # shared with its renewals; holds "ran" once one has
    warned: bool  # that it is over the daily limit
    approved: bool = False
    rejected: bool = False
    ran: bool = False


@dataclass
class Spend:
    link: Link
    call: dict
    reply: dict
    amount: Fraction
    at: int
    outcome: str | None = None


@dataclass
class Rules:
    now: int = 0
    daily: int = NO_LIMIT
    spends: list = field(default_factory=list)

    def left(self, owner):
        recent = (s for s in self.spends if s.link.trader.owner is owner and self.now - s.at < DAY)
        return max(0, self.daily - sum(s.amount for s in recent if s.outcome != "not_run"))

    def expect(self, link, call, amount, shown):
        """ "run", a refusal's code, or the way in which a new question is to be confirmed."""
        if link.ended:
            return "INVALID_TOKEN"
        if shown and (shown.link is not link or not same(shown.call, call)):
            return "CONFIRMATION_INVALID"
        if shown and shown.family:
            return "ALREADY_RAN"
        for spend in self.spends if call["idempotency_key"] else ():
            if spend.link is link and spend.call["idempotency_key"] == call["idempotency_key"]:
                return "ALREADY_RAN" if same(spend.call, call) else "IDEMPOTENCY_KEY_REUSED"
        if shown and shown.rejected:
            return "CONFIRMATION_REJECTED"
        if not link.trades:
            return "INSUFFICIENT_SCOPE"
        if call["tool"] not in link.tools or (amount or 0) > link.most:
            return "POLICY_BLOCKED"
        over = (amount or 0) > self.left(link.trader.owner)
        if over and not call["exit"]:
            return OVER
        way = "site" if over or amount is None else link.way
        if shown and self.now < shown.until and (way != "site" or shown.way == "site"):
            priced_alike = amount is not None and amount * 100 <= (shown.amount or 0) * 101
            if (shown.amount is None or priced_alike) and (shown.warned or not over):
                return "run" if shown.approved or shown.way == "chat" else "waiting"
        return "run" if way == "never" else way


def same(one, other):
    return (one["tool"], one["arguments"]) == (other["tool"], other["arguments"])


class History(RuleBasedStateMachine):
    """Two people and one agent.

    One rule draws the next step by weight. With a rule for each, Hypothesis switches some off
    for a whole history and favours its first choices, and few approved writes ever run.
    """

    def __init__(self, site, app, people, seen):
        super().__init__()
        self.site, self.app, self.people, self.seen = site, app, people, seen
        self.rules, self.links, self.questions = Rules(), [], []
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
            self.change: 9,
            self.wait: 9,
            self.connect: 3 if any(not link.ended for link in self.links) else 100,
            self.revoke: 1.5,
            self.transfer: 1.5,
        }
        self.dice.choices([*weights], [*weights.values()])[0]()

    @property
    def owner(self):
        return self.people[0]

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
        if self.rules.daily == NO_LIMIT:
            form["daily_limit"] = self.rules.daily = self.pick([60, 100])
        if way == "never" or self.pick([True, False]):
            trader = Trader.with_key(self.owner, **form)
        else:
            got = self.app.connect(self.owner, **form)
            trader = Trader(self.owner, self.site.resource, got.access, got.id, got.agent_id)
            self.refresh[got.id] = got.refresh
        self.agent = {"agent_id": trader.agent_id}
        self.links.append(Link(trader, way, most, set(TOOLS)))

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
        unrun = [q for q in self.questions if not q.family and not q.link.ended]
        if not (shown := self.recent(self.pick([unrun] * 4 + [self.questions]))):
            return
        link, call, amount = shown.link, shown.call, shown.amount
        match self.pick([*"-----+++", "link", "arguments", "amount"]):
            case "+" if amount is not None:
                amount = Fraction(int(amount * self.pick([101, 102, 102, 90])), 100)
            case "link":
                link = self.some_link()
            case "arguments":
                call = {**call, "arguments": {"n": 3}}
            case "amount":
                amount = 30 if amount is None else None
        self.send(link, call, amount, shown)

    def send(self, link, call, amount, shown=None):
        expected = self.rules.expect(link, call, amount, shown)
        token = shown and shown.reply["confirmation_token"]
        usd = None if amount is None else f"{float(amount):.2f}"
        reply = link.trader.ask(usd, confirmation_token=token, **call)
        got = verdict(reply)
        if got == ASK:
            got = "waiting" if reply["confirmation_token"] == token else reply["confirm"]
        assert got == expected, (link, call, amount, shown, self.rules.now, reply)
        self.seen[got] += 1

        if got == OVER:
            assert Fraction(reply["remaining_usd"]) == self.rules.left(self.owner)
        elif got == "run":
            self.rules.spends.append(Spend(link, call, reply, amount or 0, self.rules.now))
            self.seen[f"run after {shown.way if shown else 'no question'}"] += 1
            if shown:
                shown.family.add("ran")
                shown.ran = reply["write_id"] == shown.reply["write_id"]
                shown.until = self.rules.now
        elif got in WAYS:
            family = shown.family if shown else set()
            if shown:
                shown.until = self.rules.now
                self.seen["renewal"] += 1
            until = self.rules.now + 10 * MINUTE
            over = (amount or 0) > self.rules.left(self.owner)
            self.questions.append(Question(link, call, reply, amount, got, until, family, over))
            return True
        return False

    def answer(self):
        if not (question := self.recent([q for q in self.questions if q.way == "site"])):
            return
        trader, decision = question.link.trader, self.pick(["allow"] * 3 + ["deny"])
        person = trader.owner if self.dice.random() < 0.9 else self.pick(self.people)
        person.post(f"/approvals/{question.reply['write_id']}", decision=decision)
        if person is not trader.owner or question.ran:
            return
        if decision == "deny":
            question.rejected = True
        elif not question.approved and self.rules.now < question.until:
            question.approved, question.until = True, self.rules.now + 10 * MINUTE

    def report(self):
        if spend := self.recent(self.rules.spends):
            outcome = self.pick(["succeeded", "failed", "not_run"])
            spend.link.trader.report(spend.reply, outcome)
            spend.outcome = spend.outcome or outcome

    def change(self):
        if (link := self.some_link()).ended:
            return
        match self.pick(["way", "way", "most", "tools", "daily", "daily", "trades"]):
            case "way":
                new = self.pick(WAYS[:2] if link.trader.id in self.refresh else WAYS)
                link.trader.post("limits", confirm=new)
                if self.fresh() or WAYS.index(new) < WAYS.index(link.way):
                    link.way = new
            case "most":
                link.trader.post("limits", write_limit=(new := self.pick([20, 40, NO_LIMIT])))
                link.most = new if self.fresh() else min(new, link.most)
            case "tools":
                new = self.pick([TOOLS, TOOLS[:1]])
                link.trader.post("limits", allow="some", tools=new)
                link.tools = set(new) if self.fresh() else set(new) & link.tools
            case "daily":
                link.trader.post("limits", daily_limit=(new := self.pick([50, 100, 200])))
                self.rules.daily = new if self.fresh() else min(new, self.rules.daily)
            case "trades":
                link.trader.post("scope", scope="mcp:read" if link.trades else "mcp:trade")
                link.trades = not link.trades and self.fresh()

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
        self.rules.daily = NO_LIMIT
        self.seen["transferred"] += 1
        for link in self.links:
            link.ended = True


def test_no_history_runs_a_write_that_the_rules_forbid(site, app):
    seen = Counter()

    def history():
        site.clock.advance(days=1)  # past the limits on sign-in codes
        people = [site.sign_in(f"{name}@example.com") for name in ("ada", "bob")]
        return History(site, app, people, seen)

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
        *("run after site", "run after chat", "run after no question", "waiting", "renewal"),
        *(OVER, "POLICY_BLOCKED", "INSUFFICIENT_SCOPE", "ALREADY_RAN", "IDEMPOTENCY_KEY_REUSED"),
        *("CONFIRMATION_INVALID", "CONFIRMATION_REJECTED"),
        *("revoked", "transferred", "INVALID_TOKEN"),
    ]
    assert [name for name in reached if not seen[name]] == [], seen
