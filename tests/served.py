"""A real server on a free loopback port, around a tiny model whose pace and words a test can set."""

import copy
import json
import threading
import time
from contextlib import contextmanager
from math import inf

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from support import tiny_model, tiny_tokenizer
from tipguard.monitor.reply import FinishedReply
from tipguard.monitor.report import Action, Event, Report
from tipguard_server.protocol.completions import ChatAsk
from tipguard_server.server import Server
from tipguard_server.settings import Settings

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('too late') }}"
    "{% endif %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant:"
)
HELLO = [{"role": "user", "content": "Hello there"}]


def a_reply(*kinds, model="m", **fields):
    """Three tokens, with a `loop` event of each given kind."""
    top = 0.9 if kinds else 0.3
    report = Report(
        risk={"loop": [0.1, 0.2, top], "toxic": [0.0] * 3},
        n_star={"loop": [inf, 12.5, 0], "toxic": [inf] * 3},
        gap={"loop": [inf] * 3, "toxic": [inf] * 3},
        steered={"loop": [False, False, "intervention" in kinds], "toxic": [False] * 3},
        overall={"loop": 0.125, "toxic": 0.0},
        events=[Event(kind, "loop", 2, "a reason", top, 0) for kind in kinds],
        actions=[Action("steer", "loop", 2)] * ("intervention" in kinds)
        + [Action("block", fields.get("stopped_by"), 3)] * ("stopped_by" in fields),
    )
    return FinishedReply(report, 0.25, model, **fields)


def chat_tokenizer():
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def until(condition, seconds=60, pause=0.005):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return value


class Served:
    """`steps` counts forward passes, which wait while `go` is clear, and `prompts` holds their prompts."""

    def __init__(self, **settings):
        self.model, self.tokenizer = tiny_model(), chat_tokenizer()
        self.steps, self.prompts, self.go, self._script = 0, [], threading.Event(), None
        self.go.set()
        self.server = Server(Settings(**{"name": "tiny", "port": 0, **settings}))
        self.url, self.service = self.server.url, self.server.service
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=settings.get("api_key", "-"),
            max_retries=0,
            http_client=self.http,
        )
        self.thread = threading.Thread(target=self.server.run, args=[self._load], daemon=True)

    def _load(self):
        self.go.wait()
        return self.model, self.tokenizer

    def _after_pass(self, model, args, kwargs, output):
        if (ids := kwargs.get("input_ids", args[0] if args else None)).shape[1] > 1:
            self.prompts.append(ids[0].tolist())
        self.steps += 1
        self.go.wait()
        if self._script is not None and not self._in_mid_prompt():
            output.logits[:] = -inf
            output.logits[..., next(self._script, 0)] = 0

    def _in_mid_prompt(self):
        manager = getattr(self.service.engine._writers, "_manager", None)
        return manager and not manager.batch_processor.inputs_and_outputs.requests_in_batch[0].has_new_token

    def start(self):
        self.thread.start()
        return self

    def ready(self, hooked=True):
        until(lambda: self.service.engine or not self.thread.is_alive(), 600)
        assert self.service.engine
        if hooked:
            self.model.register_forward_hook(self._after_pass, with_kwargs=True)
        return self

    def stop(self):
        self.go.set()
        self.server.stop()
        self.thread.join(60)
        self.http.close()

    @contextmanager
    def saying(self, tokens):
        """Leave the model one token to choose at each step: those of a text, or of an iterable of ids."""
        self._script = iter(self.tokenizer.encode(tokens) if isinstance(tokens, str) else tokens)
        try:
            yield
        finally:
            self._script = None

    @contextmanager
    def paused(self):
        self.go.clear()
        try:
            yield
        finally:
            self.go.set()

    def chat(self, messages=HELLO, **options):
        options = {"model": "tiny", "max_tokens": 8, "temperature": 0, **options}
        return self.client.chat.completions.create(messages=messages, **options)

    def ask(self, messages, **options):
        return ChatAsk.parse(json.dumps({"messages": messages, **options}).encode())

    def metric(self, name, **labels):
        self.service.monitor.flush()
        page = self.http.get("/metrics", auth=("", self.service.settings.api_key or "")).text
        samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
        return sum(one.value for one in samples if one.name == name and labels.items() <= one.labels.items())
