"""A stub of the parts of vLLM 0.36 that the backend uses. Like vLLM's client, its engine is not thread-safe."""

import re
import sys
import threading
import time
from types import SimpleNamespace

END_TOKEN = 0
ANSWERS = ("Oslo", "Oslo", "Rome")


class VLLMValidationError(Exception):
    pass


class CharacterTokenizer:
    chat_template, eos_token_id = "unused", END_TOKEN
    added_tokens_decoder = {END_TOKEN: SimpleNamespace(content="\0", special=True)}  # noqa: RUF012
    all_special_tokens = ("\0",)

    def apply_chat_template(self, messages, **_):
        return messages[-1]["content"]

    def encode(self, text, **_):
        return list(map(ord, text))

    def __call__(self, texts, **_):
        return {"input_ids": list(map(self.encode, texts))}

    def decode(self, token_ids, **_):
        return "".join(map(chr, token_ids))


class FakeEngine:
    """Finishes `step_size` requests a step, by priority. A prompt with SLOW waits for `slow_requests_released`."""

    step_size = 16

    def __init__(self):
        self.queue, self.added, self.aborted_ids, self.queue_lengths = {}, [], [], []
        self.slow_requests_released, self._lock = threading.Event(), threading.Lock()
        self.resources, self.is_shut_down = SimpleNamespace(engine_dead=False), False
        self.engine_core = self

    def add_request(self, request_id, prompt, params, priority=0):
        assert not self._lock.locked()
        text = CharacterTokenizer().decode(prompt["prompt_token_ids"])
        if "INVALID" in text:
            raise VLLMValidationError("token id is out of vocabulary")
        self.queue[request_id] = request = SimpleNamespace(id=request_id, text=text, params=params, priority=priority)
        self.added.append(request)

    def abort_request(self, request_ids):
        self.aborted_ids += [self.queue.pop(request_id).id for request_id in request_ids]

    def step(self):
        assert self.queue, "vLLM would block forever"
        assert self._lock.acquire(blocking=False)
        time.sleep(0.001)
        self._lock.release()
        self.queue_lengths.append(len(self.queue))
        if any("CRASH" in request.text for request in self.queue.values()):
            raise RuntimeError("EngineCore encountered an issue")
        if any("KILL" in request.text for request in self.queue.values()):
            self.resources.engine_dead = True
            self.slow_requests_released.wait()
        ready = [r for r in self.queue.values() if "SLOW" not in r.text or self.slow_requests_released.is_set()]
        ready.sort(key=lambda request: request.priority)
        return [build_output(self.queue.pop(request.id)) for request in ready[: self.step_size]]

    def shutdown(self):
        self.is_shut_down = self.resources.engine_dead = True


def build_output(request):
    params = vars(request.params)
    if label_ids := params.get("logprob_token_ids"):
        table = {token: SimpleNamespace(logprob=-1.0 - index) for index, token in enumerate(label_ids)}
        completions = [build_completion([label_ids[0]], [table])]
    else:
        texts = [ANSWERS[(params.get("seed", 0) + index) % len(ANSWERS)] for index in range(params.get("n", 1))]
        sequences = [[*map(ord, text), END_TOKEN] for text in texts]
        completions = [build_completion(ids, [{t: SimpleNamespace(logprob=-0.1)} for t in ids]) for ids in sequences]
    return SimpleNamespace(request_id=request.id, outputs=completions)


def build_completion(token_ids, logprobs):
    return SimpleNamespace(token_ids=token_ids, logprobs=logprobs, cumulative_logprob=-1.0, finish_reason="stop")


def install_fake_vllm(monkeypatch, check_options=lambda options: None):
    """Return the list of started `LLM`s. `check_options` may raise, to fail a start-up."""
    started = []

    def start_llm(model, **options):
        check_options(options)
        started.append(
            SimpleNamespace(
                model=model,
                options=options,
                llm_engine=FakeEngine(),
                get_tokenizer=CharacterTokenizer,
                model_config=SimpleNamespace(dtype="bfloat16", max_model_len=4096),
                renderer=SimpleNamespace(shutdown=lambda: None),
            )
        )
        return started[-1]

    sampling_params = SimpleNamespace(RequestOutputKind=SimpleNamespace(FINAL_ONLY=2))
    modules = {
        "vllm": SimpleNamespace(LLM=start_llm, SamplingParams=SimpleNamespace, sampling_params=sampling_params),
        "vllm.platforms": SimpleNamespace(current_platform=SimpleNamespace(is_cpu=bool)),
        "vllm.exceptions": SimpleNamespace(VLLMValidationError=VLLMValidationError),
        "vllm.inputs": SimpleNamespace(tokens_input=lambda token_ids: {"prompt_token_ids": token_ids}),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr("consensus.backends.vllm_engine._engines", {})
    monkeypatch.setattr("consensus.backends.vllm_engine._POLL_SECONDS", 0.01)
    monkeypatch.setattr("consensus.backends.vllm._read_config", lambda _: {"num_attention_heads": 8})
    monkeypatch.setattr("consensus.inference.device.resolve_revision", lambda name, *_: re.sub(r"\W", "", name))
    return started
