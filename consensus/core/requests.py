"""Generation requests and responses, and generation in rounds for early stopping."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from consensus.core.errors import RowError
from consensus.core.records import Generation, Message, Question, WorkingRecord

PLACEHOLDER_LOGPROB = -9999
"""The sentinel that servers return for a very unlikely token. It is not a log-probability."""


class Prompt(NamedTuple):
    messages: Sequence[Message]
    max_tokens: int
    cue: str = "Answer:"
    """The prefix of each reply, for a model without a chat template."""
    stop: str = "\n"
    """The stop string for a model without a chat template. A chat model stops at its end-of-turn token."""
    task: str = "short"
    question: Question | None = None
    """The source record, to which token usage is added. Only the mock backend reads its content and `task`."""
    prefill: bool = False
    """Whether `cue` also prefills a chat model's reply. For a server it is appended to the last message."""
    is_dialogue: bool = False
    """Whether earlier assistant messages are turns of one conversation, not few-shot examples that start with `cue`."""
    options: Mapping[str, Any] = {}
    """The parameters of a logged request, such as `tools`."""

    def record_usage(self, prompt_tokens: int, completion_tokens: int) -> None:
        """Add one request's token counts to the usage of the record that is being scored."""
        if isinstance(self.question, WorkingRecord):
            self.question.token_usage.append((prompt_tokens, completion_tokens))

    def to_messages(self) -> list[Message]:
        """Return the messages for a model that does not support prefilling."""
        *earlier, last = self.messages
        return [*earlier, last | {"content": f"{last['content']}\n{self.cue}"} if self.prefill else last]

    def to_text(self) -> str:
        cue = "" if self.is_dialogue else f"{self.cue} "
        turns = (
            f"{cue}{message['content']}\n\n" if message["role"] == "assistant" else f"{message['content']}\n"
            for message in self.messages
        )
        return "".join(turns) + self.cue


class Request(NamedTuple):
    prompt: Prompt
    greedy: bool = True
    samples: range = range(0)
    seed: int = 0
    """Sample i uses the seed `seed + i`, regardless of the rest of the batch."""
    captures_hidden_states: bool = False
    """Whether to capture the greedy reply's hidden states, if the backend supports that."""


class Truncation(NamedTuple):
    """Truncation of the sampling distribution. The order is temperature, top-k, top-p."""

    top_p: float = 1.0
    top_k: int = 0

    def get_active_fields(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}


NO_TRUNCATION = Truncation()


class Replies(NamedTuple):
    """A backend's response to one request.

    Attributes:
        greedy: The reply at temperature 0, or None if the request's `greedy` is false.
        samples: One sampled reply for each index in the request's `samples`.
    """

    greedy: Generation | None
    samples: Sequence[Generation]


Labels = Sequence[Sequence[str]]
"""The spellings of each label."""


class Rounds(NamedTuple):
    counts: Sequence[int] = ()
    """The sample counts at which a request may stop early, in ascending order."""
    select_unfinished_records: Callable[[Mapping[int, Replies]], Collection[int]] = lambda paused: ()
    """Maps the replies so far, by request index, to the indices of the requests that continue."""

    def get_next_count(self, sample_count: int, request: Request) -> int:
        """Return the request's sample count at the end of its next round."""
        return min([len(request.samples), *(count for count in self.counts if count > sample_count)])

    def get_first_count(self, request: Request) -> int:
        """Return the first round's sample count. If `counts` includes 0, that round is the greedy reply alone."""
        return self.get_next_count(-1 if request.greedy else 0, request)


ONE_ROUND = Rounds()


def run_rounds(
    generate: Callable[[dict[int, Request]], Sequence[Replies | RowError]], requests: Sequence[Request], rounds: Rounds
) -> list[Replies | RowError]:
    """Call `generate` once for each round, with the next part of each unfinished request by index."""
    results: dict[int, Replies | RowError] = {}
    unfinished = dict.fromkeys(range(len(requests)), Replies(None, ()))
    while unfinished:
        parts = {
            index: _build_round_request(requests[index], partial_replies, rounds)
            for index, partial_replies in unfinished.items()
        }
        paused = {}
        for (index, partial_replies), part in zip(unfinished.items(), generate(parts), strict=True):
            if not isinstance(part, RowError):
                part = Replies(partial_replies.greedy or part.greedy, [*partial_replies.samples, *part.samples])
                if len(part.samples) < len(requests[index].samples):
                    paused[index] = part
            results[index] = part
        unfinished = (
            {index: paused[index] for index in sorted(rounds.select_unfinished_records(paused))} if paused else {}
        )
    return list(results.values())


def _build_round_request(request: Request, partial_replies: Replies, rounds: Rounds) -> Request:
    if not (sample_count := len(partial_replies.samples)) and not partial_replies.greedy:
        return request._replace(samples=request.samples[: rounds.get_first_count(request)])
    return request._replace(
        greedy=False, samples=request.samples[sample_count : rounds.get_next_count(sample_count, request)]
    )
