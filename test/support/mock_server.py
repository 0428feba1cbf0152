"""A stand-in for an SGLang server: in a thread, or as the process that `Server` launches.

It imports only the standard library, so that it starts in a moment. Flags that begin with `--mock-`
make the process misbehave.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import random
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LAUNCH_SETTINGS = {
    None: {},
    "target": {"state": "on", "mode": "auto", "lookup": "on", "guesses": 12, "num_steps": 7},
    "draft": {"state": "on", "tenant_slowdown": 0.1},
}


@dataclasses.dataclass
class MockServer:
    """A target that is not paused streams three tokens a chunk, and any other server one."""

    role: str | None = None
    model: str = "./mock"  # not a name, so that nothing asks the Hub for it
    port: int = 0
    api_key: str | None = None
    admin_key: str | None = None
    step_s: float = 0.001
    wrong_from: int | None = None  # the position from which its answers are not plain decoding's
    incremental: bool = False
    failure: str | None = None  # how a stream ends early: "error", "abort", "cut" or "exit"
    suffix: str = ""  # of every token's text
    parse: dict | None = None
    sources: dict = dataclasses.field(default_factory=dict)  # each one's share of the tokens
    drafters: list = dataclasses.field(
        default_factory=lambda: [{"address": "zmq://mock:1", "up": True, "model": "small"}]
    )

    def __post_init__(self):
        self.settings = dict(LAUNCH_SETTINGS[self.role])
        self.counters = {"rounds.parallel": 0}
        self.events = []  # (route, body, the settings at the time)
        self.cache = set()
        self.memory = set()  # the prompts of the answers that it could draft from
        self.recalled = 0  # answers that it did draft so
        self.authorizations = set()
        self.more_status = {}
        self.http = _Http(("127.0.0.1", self.port), _Handler)
        self.http.mock = self
        self.url = f"http://127.0.0.1:{self.http.server_port}"

    def __enter__(self):
        threading.Thread(target=self.http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.http.shutdown()
        self.http.server_close()

    def bodies(self, route):
        return [body for name, body, _ in self.events if name == route]

    def status(self):
        links = {"drafters": self.drafters} if self.role == "target" else {"targets": []}
        common = {
            "role": self.role,
            "version": "0.1.0",
            "hardware": "mock",
            "settings": self.settings,
            "parse": self.parse,
        }
        links |= self.more_status
        return {**common, "counters": self.counters, "estimates": {"verify_s": 0.2}, **links}

    def chunks(self, body):
        prompt, sampling = tuple(body["input_ids"]), body["sampling_params"]
        rng = random.Random(repr((prompt, sampling.get("sampling_seed"))))
        ids = [rng.randrange(1000) for _ in range(sampling["max_new_tokens"])]
        if self.wrong_from is not None:
            ids[self.wrong_from :] = [token + 1 for token in ids[self.wrong_from :]]
        stride = 3 if self.role == "target" and self.settings["state"] == "on" else 1
        cached = len(prompt) - 1 if prompt in self.cache else 0
        self.cache.add(prompt)
        if self.role == "target" and sampling.get("custom_params") != {"spectre": False}:
            self.recall(prompt, body.get("cache_salt"), len(ids))
        ends = [*range(1, len(ids), stride), len(ids)]
        for step, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            meta = {"completion_tokens": end, "cached_tokens": cached, "finish_reason": None}
            if end == len(ids):
                meta["finish_reason"] = {"type": "length"}
                if stride > 1:
                    meta["spec_verify_ct"] = step
                    self.counters["rounds.parallel"] += step
            part = ids[start if self.incremental else 0 : end]
            text = "".join(f" w{token}{self.suffix}" for token in part)
            yield {"text": text, "output_ids": part, "meta_info": meta}

    def recall(self, prompt, salt, tokens):
        memory = self.settings.get("memory")
        if self.settings["state"] == "on" and (memory == "shared" or (memory == "salted" and salt)):
            self.recalled += prompt in self.memory
        self.memory.add(prompt)
        for source, share in self.sources.items() if self.settings["state"] == "on" else ():
            for outcome, count in (("accepted", share * tokens), ("rejected", 1)):
                name = f"source_tokens.{source}.{outcome}"
                self.counters[name] = self.counters.get(name, 0) + count

    def chat_chunks(self, body):
        """As SGLang's chat route streams, when it is asked for ids and counts."""
        prompt = body.get("input_ids") or json.dumps(body["messages"]).encode()
        sampling = {"max_new_tokens": body["max_tokens"], "sampling_seed": body.get("seed")}
        sampling["custom_params"] = body.get("custom_params")
        yield {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
        shown = 0
        for chunk in self.chunks(body | {"input_ids": prompt, "sampling_params": sampling}):
            meta = chunk["meta_info"]
            usage = {"prompt_tokens": len(prompt), "completion_tokens": meta["completion_tokens"]}
            yield {"choices": [{"delta": {"content": chunk["text"][shown:]}}], "usage": usage}
            shown = len(chunk["text"])
        yield {"choices": [{"delta": {}, "finish_reason": "length"}]}
        extra = {"output_ids": [chunk["output_ids"]]}
        extra["cached_tokens_details"] = {"device": meta["cached_tokens"], "host": 0}
        extra["spec_tokens_details"] = {"spec_verify_ct": meta.get("spec_verify_ct", 0)}
        yield {"choices": [], "sglext": extra}
        yield {"choices": [], "usage": usage}


class _Http(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        mock = self.server.mock
        mock.authorizations.add(authorization := self.headers["Authorization"])
        if mock.api_key and authorization != f"Bearer {mock.api_key}":
            return self.reply(401, {"error": "Unauthorized"})
        routes = {"/ready": {}, "/model_info": {"model_path": mock.model}}
        if mock.role:
            routes["/spectre"] = mock.status()
        self.reply(200 if self.path in routes else 404, routes.get(self.path, {}))

    def do_POST(self):
        mock, route = self.server.mock, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        mock.events.append((route, body, dict(mock.settings)))
        if route in ("/generate", "/v1/chat/completions"):
            with contextlib.suppress(ConnectionError):
                self.stream(mock, (mock.chat_chunks if "messages" in body else mock.chunks)(body))
        elif mock.admin_key and self.headers["Authorization"] != f"Bearer {mock.admin_key}":
            self.reply(401, {"error": "Unauthorized"})
        elif route == "/flush_cache":
            mock.cache.clear()
            mock.memory.clear()
            self.reply(200, {})
        elif body.get("num_steps", 0) > 7:
            self.reply(400, {"error": {"message": "num_steps is above the launch's"}})
        else:
            mock.settings.update(body)
            self.reply(200, mock.status())

    def reply(self, code, document):
        self.send_response(code)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def stream(self, mock, chunks):
        self.send_response(200)
        self.end_headers()
        for step, chunk in enumerate(chunks):
            time.sleep(mock.step_s)
            if step and mock.failure:
                return self.fail(mock.failure, chunk)
            self.event(json.dumps(chunk))
        self.event("[DONE]")

    def fail(self, how, chunk):
        if how == "exit":
            print("mock: out of memory", flush=True)
            os._exit(1)
        if how == "error":
            self.event(json.dumps({"error": {"message": "the input is too long"}}))
        if how == "abort":
            finish = {"finish_reason": {"type": "abort", "message": "the queue is full"}}
            chunk |= {"meta_info": finish, "choices": [{"finish_reason": "abort"}]}
            self.event(json.dumps(chunk))

    def event(self, data):
        self.wfile.write(f"data: {data}\n\n".encode())


def install_as_sglang(folder: Path) -> dict[str, str]:
    """Returns the environment in which `python -m sglang.launch_server` runs this file."""
    (folder / "sglang").mkdir()
    (folder / "sglang" / "__init__.py").touch()
    (folder / "sglang" / "launch_server.py").write_text(Path(__file__).read_text())
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "MOCK_LAUNCHES": str(folder / "launches.jsonl")}


def launches(env: dict[str, str]) -> list[dict]:
    """Every launch so far: its `argv`, `cores`, `pids`, and how many others were `alive`."""
    path = Path(env["MOCK_LAUNCHES"])
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _record_launch(pids):
    alive = sum(Path(f"/proc/{other['pids'][0]}").exists() for other in launches(os.environ))
    cores = sorted(os.sched_getaffinity(0))
    with open(os.environ["MOCK_LAUNCHES"], "a") as file:
        print(
            json.dumps({"argv": sys.argv, "cores": cores, "pids": pids, "alive": alive}), file=file
        )


def _main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--model-path", "--spectre-role", "--mock-failure"):
        parser.add_argument(flag)
    parser.add_argument("--port", type=int)
    parser.add_argument("--mock-wrong-from", type=int)
    parser.add_argument("--mock-state")
    parser.add_argument("--mock-suffix", default="")
    parser.add_argument("--mock-start", choices=["crash", "hang"])
    args, _ = parser.parse_known_args()
    # The hardest child to clean up: one that has left the server's process group.
    child = subprocess.Popen(["sleep", "120"], start_new_session=True)
    _record_launch([os.getpid(), child.pid])
    if args.mock_start == "crash":
        sys.exit("mock: no such model")
    if args.mock_start == "hang":
        child.wait()
    mock = MockServer(args.spectre_role, args.model_path, args.port, suffix=args.mock_suffix)
    mock.wrong_from, mock.failure = args.mock_wrong_from, args.mock_failure
    mock.settings |= {"state": args.mock_state} if args.mock_state else {}
    mock.http.serve_forever()


if __name__ == "__main__":
    _main()
