"""Random names and typed values, each with the formats that records and answers use for it."""

import datetime
import random
from typing import NamedTuple

_SYLLABLES = ("al ba cor del en fa gri hol is jo ken lu mer nor ol pa quin ra sen ti ur ven wil xa yan zo").split()  # noqa: SIM905
_WORDS = (  # noqa: SIM905
    "Basic Plus Pro Team Starter Premium Business Gold Silver Bronze Lite Max Mini Ultra Classic Flex Core North South "
    "Harbor Summit Maple Cedar Aurora Atlas Nova Echo Orion Delta Falcon Juniper Coral Ember Sierra Metro Prime"
).split()


class Value(NamedTuple):
    key: object
    """Equal for equal values."""
    stored: list[object]
    """Formats in a record."""
    spoken: list[str]
    """Formats in an answer."""


def generate_word(rng: random.Random) -> str:
    return "".join(rng.sample(_SYLLABLES, rng.randint(2, 3))).capitalize()


def generate_entities(count: int, rng: random.Random) -> list[str]:
    style, stem = rng.randrange(4), generate_word(rng)
    if style == 0:
        return [
            generate_word(rng) + suffix for suffix in rng.sample(["", "a", "o", "is", "ex", "on", "el", "y"], count)
        ]
    if style == 1:
        return [f"{stem[:2].upper()}-{number}" for number in rng.sample(range(100, rng.choice([130, 9999])), count)]
    return [f"{stem} {word}" if style == 2 else word for word in rng.sample(_WORDS, count)]


def format_number(number: float, unit: str) -> list[str]:
    """`unit` is a format string, such as `${}`."""
    if number != int(number):
        return [unit.format(text) for text in (f"{number:.2f}", f"{number:,.2f}")]
    texts = [f"{int(number)}", f"{int(number):,}", f"{int(number):,}"]
    return [unit.format(text) for text in texts + [f"{number:,.2f}"] * (unit[0] in "$€£")]


def generate_value(kind: str, rng: random.Random) -> Value:
    """`kind` is date, time, person, url, flag, alternatives between `|`, or a unit as `format_number` takes it."""
    if kind == "date":
        date = datetime.date(2019, 1, 1) + datetime.timedelta(rng.randrange(3300))
        written = [f"{date:%B} {date.day}, {date.year}", f"{date.day} {date:%B %Y}", f"{date:%b} {date.day}, {date:%Y}"]
        stored: list[object] = [str(date), f"{date}T{rng.randint(10, 19)}:{rng.randint(10, 59)}:00Z", *written]
        return Value(date, stored, [*written, str(date), f"{date:%B} {date.day}", f"{date.day} {date:%B}"])
    if kind == "time":
        time = datetime.time(rng.randint(5, 23), rng.choice([0, 0, 15, 30, 45]))
        twelve_hour = f"{time:%I:%M %p}".lstrip("0")
        formats = [f"{time:%H:%M}", twelve_hour, twelve_hour.lower().replace(":00", "")]
        return Value(time, [*formats], formats)
    if kind == "flag":
        flag = rng.random() < 0.5
        return Value(flag, [flag, "Yes" if flag else "No"], ["available" if flag else "not available"])
    if "{}" in kind:
        scales = [rng.randint(2, 30), rng.randint(2, 99), rng.randint(2, 60) * 5]
        if kind[0] in "$€£":
            scales += [rng.randint(2, 300) * 50, rng.randint(100, 19999) / 100, rng.randint(3, 99) + 0.99]
        number = rng.randint(2, 95) if "%" in kind else rng.choice(scales)
        return Value(number, [*format_number(number, kind), number], format_number(number, kind))
    if kind == "url":
        text = f"https://{rng.choice(['help', 'docs', 'www'])}.example.com/{generate_word(rng).lower()}"
    else:
        text = f"{generate_word(rng)} {generate_word(rng)}" if kind == "person" else rng.choice(kind.split("|"))
    return Value(text, [text], [text])
