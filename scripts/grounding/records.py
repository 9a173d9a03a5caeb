"""Generates questions about tables and records: lookups, missing values, comparisons and arithmetic."""

import json
import random
from collections.abc import Iterator

from templates import Row, build_slot, sample_pair
from values import Value, format_number, generate_entities, generate_value

_SCHEMAS = {
    "plan": "monthly price=${};annual price=${};storage={} GB;user limit={};trial length={} days;SSO=flag;"
    "signup page=url",
    "order": "total=${};shipping fee=${};order date=date;delivery date=date;courier=person;tracking link=url;"
    "status=pending|shipped|delivered|cancelled|refunded",
    "medicine": "adult dose={} mg;child dose={} mg;daily maximum={} mg;dosing interval={} hours;"
    "form=tablet|syrup|patch",
    "branch": "opening time=time;closing time=time;manager=person;parking=flag;delivery=flag;staff count={};"
    "website=url",
    "division": "revenue=${} million;profit=${} million;growth={}%;margin={}%;headcount={};director=person",
    "device": "price=€{};battery life={} hours;weight={} g;warranty={} months;launch date=date;fast charging=flag",
    "train": "departure time=time;arrival time=time;fare=£{};change fee=£{};platform={};wifi=flag;travel date=date",
    "account": "balance=${};credit limit=${};interest rate={}%;payment date=date;holder=person;overdraft=flag",
    "apartment": "rent=€{};deposit=€{};floor area={} m²;notice period={} days;move-in date=date;storage=flag",
    "ticket": "assignee=person;reporter=person;priority=low|medium|high|urgent;due date=date;response time={} minutes",
    "cluster": "memory={} GB;node count={};rate limit={} requests;retention={} days;backups=flag;region=EU|US|Asia",
    "workshop": "trainer=person;fee=${};start time=time;date=date;capacity={} people;level=beginner|advanced|expert",
    "cover": "premium=£{};excess=£{};claim limit=£{};waiting period={} days;dental care=flag;expiry date=date",
    "club": "points={};wins={};losses={};captain=person;attendance={};next match=date",
}
_QUALIFIERS = (
    "weekday|weekend|holiday",
    "Q1|Q2|Q3|Q4",
    "old|new",
    "member|non-member|student",
    "January|February|March|April",
    "domestic|international",
    "peak|off-peak",
)
_STATEMENTS = (
    "The {field} for {entity} is {value}.",
    "{entity}'s {field} is **{value}**.",
    "For the {entity} {noun}, the {field} is {value}.",
    "Our records show {value} as the {field} of {entity}.",
    "- {entity}, {field}: {value}",
    "If you mean {entity}, its {field} is {value}.",
)
_SHORT_ANSWERS = ("{value}", "It's {value}.", "The {field} is {value}.", '{{"{field}": "{value}"}}')
_QUESTIONS = ("What is the {field} for {entity}?", "{entity} {field}?", "Could you look up {entity}'s {field}, please?")
_MISSING = (
    "The {field} for {entity} isn't listed",
    "I don't have the {field} for {entity}",
    "There is no {field} on record for {entity}",
)


def format_table(table: list[list[object]], rng: random.Random) -> str:
    """`table` has a header row, and one row for each entity."""
    header, *rows = table
    style = rng.choice(["markdown", "markdown", "html", "json", "json", "yaml", "csv", "prose"])
    if style == "json":
        keys = [str(name).lower().replace(" ", "_") for name in header]
        records = [dict(zip(keys, row, strict=True)) for row in rows]
        return json.dumps(records, indent=rng.choice([None, None, 2]))
    if style == "yaml":
        return "\n".join(f"{name}: {json.dumps(cell)}" for row in rows for name, cell in zip(header, row, strict=True))
    if style == "prose":
        facts = [[f"the {n} is {c}" for n, c in zip(header[1:], row[1:], strict=True) if c is not None] for row in rows]
        return " ".join(f"For {row[0]}, {', '.join(texts)}." for row, texts in zip(rows, facts, strict=True))
    cells = [["n/a" if cell is None else str(cell) for cell in row] for row in table]
    if rng.random() < 0.35:
        cells = [list(column) for column in zip(*cells, strict=True)]
    if style == "html":
        return "<table>" + "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in cells) + "</table>"
    if style == "csv":
        return "\n".join(";".join(row) for row in cells)
    cells.insert(1, ["---"] * len(cells[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


class RecordSet:
    """One random table, and the answer templates that it supports."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.noun, schema = rng.choice(list(_SCHEMAS.items()))
        pairs = [field.split("=") for field in schema.split(";")]
        self.kinds = dict(rng.sample(pairs, rng.randint(2, 5)))
        if rng.random() < 0.3:
            field, kind = rng.choice(pairs)
            first_year = rng.randint(2016, 2025)
            years = "|".join(map(str, range(first_year, first_year + 4)))
            self.kinds = {f"{word} {field}": kind for word in rng.choice([years] * 5 + [*_QUALIFIERS]).split("|")}
        self.entities = generate_entities(rng.randint(1, 5), rng)
        self.cells = {(e, f): generate_value(kind, rng) for e in self.entities for f, kind in self.kinds.items()}

    def generate_rows(self) -> Iterator[Row]:
        rng, (entity, field) = self.rng, self.rng.choice(list(self.cells))
        names = {"entity": entity, "field": field, "noun": self.noun}
        question, null_cell, fields = rng.choice(_QUESTIONS).format(**names), None, list(self.kinds)
        task, is_numeric = rng.random(), "{}" in self.kinds[field] and "%" not in self.kinds[field]
        if task < 0.17:
            invented = rng.choice(_STATEMENTS).format(**names, value=self._sample_wrong_text(entity, field))
            template = build_slot(f"{rng.choice(_MISSING).format(**names)}.", f"+{invented}")
            if rng.random() < 0.5:
                null_cell = entity, field
            else:
                fields.remove(field)
        elif task < 0.37 and is_numeric:
            question, template = self._build_arithmetic_question(entity, field)
        elif task < 0.55:
            template = rng.choice(_SHORT_ANSWERS).format(**names, value=self._build_value_slot(entity, field))
        else:
            others = rng.sample(list(self.cells), rng.choice([0, 0, 1, 2]))
            template = rng.choice([" ", "\n"]).join(
                rng.choice(_STATEMENTS).format(entity=e, field=f, noun=self.noun, value=self._build_value_slot(e, f))
                for e, f in dict.fromkeys([(entity, field), *others])
            )
            if task > 0.96:
                template = build_slot(self._describe_cell(entity, field), rng.choice(_MISSING).format(**names)) + "."
        format_index = rng.randrange(60)

        def get_stored_value(value: Value) -> object:
            return value.stored[format_index % len(value.stored)]

        table: list[list[object]] = [[self.noun.capitalize(), *fields]]
        table += [
            [e, *(None if (e, f) == null_cell else get_stored_value(self.cells[e, f]) for f in fields)]
            for e in self.entities
        ]
        yield from sample_pair(question, [format_table(table, rng)], template, rng)

    def _describe_cell(self, entity: str, field: str) -> str:
        return f"The {field} for {entity} is {self.rng.choice(self.cells[entity, field].spoken)}"

    def _build_value_slot(self, entity: str, field: str) -> str:
        return build_slot(self.rng.choice(self.cells[entity, field].spoken), self._sample_wrong_text(entity, field))

    def _sample_wrong_text(self, entity: str, field: str) -> str:
        """Usually a value of the same type from the same row or column."""
        kind, key = self.kinds[field], self.cells[entity, field].key
        values = [v for (e, f), v in self.cells.items() if (e == entity or f == field) and self.kinds[f] == kind]
        values = [value for value in values if value.key != key and self.rng.random() < 0.85]
        while not values:
            values = [value for value in [generate_value(kind, self.rng)] if value.key != key]
        return self.rng.choice(self.rng.choice(values).spoken)

    def _build_arithmetic_question(self, entity: str, field: str) -> tuple[str, str]:
        rng, unit, other = self.rng, self.kinds[field], self.rng.choice(self.entities)
        left, right = (float(str(self.cells[name, field].key)) for name in (entity, other))

        def format_value(number: float) -> str:
            return rng.choice(format_number(round(number, 2), unit))

        if left == right:
            count, percent = rng.randint(2, 12), rng.choice([5, 10, 15, 20, 25, 50])
            question, result, working = rng.choice(
                [
                    (f"What is the total {field} for {count} of {entity}?", left * count, f"{count} × {{}}"),
                    (f"What is {entity}'s {field} with {percent}% off?", left - left * percent / 100, "down from {}"),
                    (f"What is {percent}% of the {field} for {entity}?", left * percent / 100, f"{percent}% of {{}}"),
                ]
            )
            working, sentence = working.format(format_value(left)), rng.choice(["That comes to {}", "It would be {}"])
        elif rng.random() < 0.4:
            question, result = f"What is the combined {field} of {entity} and {other}?", left + right
            working, sentence = f"{format_value(left)} + {format_value(right)}", "Together, they come to {}"
        else:
            question, result = f"How does {entity}'s {field} compare with {other}'s?", abs(left - right)
            words = rng.choice([("higher", "lower"), ("more", "less")])[:: 1 if left > right else -1]
            working = f"{format_value(left)} versus {format_value(right)}"
            sentence = f"{entity}'s {field} is {{}} {build_slot(*words)} than {other}'s"
        wrong = result + rng.choice([1, 2, 5, 10, 20, rng.randint(3, 9) * max(1, round(result / 20))]) * (
            rng.choice([-1, 1]) if result > 25 else 1
        )
        slot = build_slot(format_value(result), format_value(wrong))
        return question, sentence.format(slot) + rng.choice([".", f" ({working}).", f": {working}."])
