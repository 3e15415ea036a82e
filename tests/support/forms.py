"""Reading a form from a page as a browser does, to submit it later or more than once."""

from dataclasses import dataclass
from html.parser import HTMLParser


@dataclass
class Form:
    """`fields` has a list of values for each name, hidden and prefilled ones included."""

    person: object
    url: str
    fields: dict

    def submit(self, **changes):
        """A change to None leaves the field out. The CSRF token is the person's current one."""
        return self.person.post(self.url, **self.fields | changes)


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.buttons, self._button = [], None
        self._action, self._fields = "", {}

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "form":
            self._action, self._fields = given.get("action", ""), {}
        elif tag == "button":
            self._button = {"formaction": self._action, **given, "text": "", "form": self._fields}
            self.buttons.append(self._button)
        elif tag == "input" and given.get("name") not in (None, "csrf_token"):
            unticked = given.get("type") in ("radio", "checkbox") and "checked" not in given
            if not unticked and "disabled" not in given:
                self._fields.setdefault(given["name"], []).append(given.get("value", ""))

    def handle_data(self, data):
        if self._button:
            self._button["text"] += data

    def handle_endtag(self, tag):
        if tag == "button":
            self._button = None


def read_form(person, page, text):
    parser = _Parser()
    parser.feed(page.text)
    found = [button for button in parser.buttons if " ".join(button["text"].split()) == text]
    assert len(found) == 1, f"{len(found)} buttons say {text!r} on {page.url}"
    button = found[0]
    pressed = {button["name"]: [button.get("value", "")]} if "name" in button else {}
    return Form(person, str(page.url.join(button["formaction"])), button["form"] | pressed)
