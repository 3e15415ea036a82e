"""Random text and JSON, so that each seed gives inputs that no code was tuned to."""

import json
import random
import string

_ALPHABETS = (
    *[string.ascii_lowercase] * 5,
    string.ascii_letters + string.digits,
    "éüßñçøабвгд代理交易",
)


def word(chance=random):
    return "".join(chance.choices(chance.choice(_ALPHABETS), k=chance.randint(2, 12)))


def words(count, chance=random):
    return " ".join(word(chance) for _ in range(count))


def document(size):
    """Return an object of about `size` bytes, with nested values of every kind."""
    fields = {}
    while size > 0:
        name, value = f"{word()}_{len(fields)}", _value(2)
        fields[name] = value
        size -= len(json.dumps({name: value}, ensure_ascii=False).encode())
    return fields


def _value(depth):
    match random.randrange(7 if depth else 5):
        case 0:
            return random.randrange(-(10**9), 10**9)
        case 1:
            return round(random.uniform(0, 10**5), random.randrange(7))
        case 2:
            return random.choice([True, False, None])
        case 3 | 4:
            return words(random.randint(1, 6)) + random.choice(["", "", '"', "\n", "\\"])
        case 5:
            return [_value(depth - 1) for _ in range(random.randrange(5))]
        case _:
            return {f"{word()}_{n}": _value(depth - 1) for n in range(random.randrange(5))}
