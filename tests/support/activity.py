"""Reading the rows of /activity, and of its CSV."""

import csv
import io
import re
from types import SimpleNamespace

from tests.support.actors import words


def rows(person, **query):
    """Each row's `line`, which shows while it is closed, its `steps`, and its `state`."""
    page, found = person.get("/activity", **query), []
    assert page.status_code == 200, words(page)
    listed = page.text.partition('class="rows activity"')[2].partition("</ul>")[0]
    for row in re.split(r'<(?:summary|div) class="entry[^>]*>', listed)[1:]:
        line, _, steps = (words(SimpleNamespace(text=one)) for one in row.partition("</summary>"))
        state = re.search(r'class="badge[^>]*>(.*?)<', row)
        found.append(SimpleNamespace(line=line, steps=steps, state=state and state[1]))
    return found


def trades(person, **query):
    return [row for row in rows(person, **query) if row.state]


def csv_rows(person, **query):
    text = person.get("/activity.csv", **query).content.decode("utf-8-sig")
    return list(csv.DictReader(io.StringIO(text, newline="")))
