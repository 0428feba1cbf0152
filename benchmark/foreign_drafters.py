"""What drafters with other tokenizers bring, with the lookup off. Three parts, which run alone:

speed    the speedup over a plain server. It needs a quiet machine.
accept   tokens per verify, with chains of a fixed length that the target always waits for.
offline  for the answers that `accept` has saved: the same figure if the drafter's model is given
         each whole answer (teacher forcing), and with transformers' universal assisted generation.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import os.path
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sglang_spec.cli import cores, launch, load, models, prompts
from sglang_spec.cli.bench import table
from sglang_spec.cli.bench.arms import Arm, Endpoint
from sglang_spec.cli.bench.runner import Benchmark
from sglang_spec.cli.bench.sample import SampleSettings, sample
from sglang_spec.cli.generate import Request
from sglang_spec.cli.servers import HOST, free_port
from sglang_spec.translation import chat
from sglang_spec.translation.describe import describe_tokenizer
from sglang_spec.translation.vocabulary import spellings_in

DRAFTERS = ["ibm-granite/granite-4.0-350m", "openai-community/gpt2"]
DEPTH = 4  # of the chains by which accept lengths are compared
FIXED = {"mode": "ordinary", "verify_budget": "full", "num_steps": DEPTH, "prompt_keep": 1}
SMALL_POOL = ["--max-total-tokens", "4096"]


class Servers:
    """One target with all the drafters, which take turns."""

    def __init__(self, args: argparse.Namespace) -> None:
        flags = {"model_flags": SMALL_POOL, "target_flags": ["--spectre-lookup", "off"]}
        setup = launch.Launch(args.model, "", cores.choose(None, None), args.out / "logs", **flags)
        self.drafters, links = [], []
        for model in args.drafters:
            name, link = model.rpartition("/")[2], f"zmq://{HOST}:{free_port()}"
            models.download(model)
            own = dataclasses.replace(setup, draft_model=model, link=link, logs=setup.logs / name)
            own.logs.mkdir(parents=True, exist_ok=True)
            self.drafters.append(Endpoint.of(name, own.drafter()))
            links.append(link)
        self.target = Endpoint.of("target", setup.target(",".join(links)))
        self.plain = Endpoint.of("plain", setup.plain())

    def use(self, chosen: Endpoint | None) -> None:
        for drafter in self.drafters:
            drafter.client.configure({"state": "on" if drafter is chosen else "paused"})


def requests_of(args: argparse.Namespace, count: int, tokens: int) -> list[Request]:
    settings = SampleSettings(args.seed, tokens, 0.0, max_prompt_tokens=args.max_prompt_tokens)
    pool, encode = prompts.read_prompts(args.prompts), models.Tokenizer(args.model).encode
    return sample(pool, args.num_prompts or count, encode, settings)


def speed(args: argparse.Namespace) -> None:
    servers, requests = Servers(args), requests_of(args, 4, 48)
    arms = [Arm("plain", "baseline", servers.plain)]
    for drafter in servers.drafters:
        use = functools.partial(servers.use, drafter)
        arms.append(Arm(drafter.name, "variant", servers.target, [drafter], before=use))
    options = {"repeats": args.repeats, "idle_s": 0, "output": args.out / "speed.json"}
    table.show(Benchmark(arms, [load.Load()], requests, **options).run(), counters=False)


def accept(args: argparse.Namespace) -> None:
    servers, requests = Servers(args), requests_of(args, 10, 64)
    requests = [dataclasses.replace(r, temperature=args.temperature) for r in requests]
    target, running = servers.target.client, [e.server for e in (servers.target, *servers.drafters)]
    with launch.supervising(running):
        launch.bring_up(running)
        target.configure({"state": "paused"})
        plain = load.ask(target, requests, len(requests))
        saved = {a.request.name: [a.request.input_ids, a.output_ids] for a in plain}
        (args.out / "answers.json").write_text(json.dumps(saved))
        target.configure({"state": "on", **FIXED})
        for drafter in servers.drafters:
            servers.use(drafter)
            target.flush_cache()  # the drafter reads each prompt while the target does
            before, answers = target.require("target"), load.ask(target, requests)
            if any(a.differs_at(b) is not None for a, b in zip(answers, plain, strict=True)):
                raise SystemExit(f"An answer differs with {drafter.name}.")
            counted = target.require("target").counted_since(before)
            rounds = sum(count for name, count in counted.items() if name.startswith("rounds."))
            length = sum(len(answer.output_ids) - 1 for answer in answers) / rounds
            late = counted.get("missed_deadlines", 0)
            print(f"{drafter.name}: {length:.2f} in {rounds:.0f} rounds ({late:.0f} late)")


def offline(args: argparse.Namespace) -> None:
    import torch
    import transformers

    saved = json.loads((args.out / "answers.json").read_text())
    messages = {prompt.name: prompt.messages for prompt in prompts.read_prompts(args.prompts)}
    large = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = sum(len(answer) - 1 for _, answer in saved.values())
    print(f"{len(saved)} answers, {tokens} tokens after their first")
    for name in args.drafters:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        pair = OfflinePair(large, transformers.AutoTokenizer.from_pretrained(name), model)
        with torch.no_grad():
            forced = sum(pair.forced_rounds(messages[key], *both) for key, both in saved.items())
            print(f"{name}, teacher-forced: {tokens / forced:.2f}", flush=True)
            assisted = sum(itertools.starmap(pair.assisted_rounds, saved.values()))
            print(f"{name}, universal assisted generation: {tokens / assisted:.2f}", flush=True)


class OfflinePair:
    """Both methods count the rounds that an answer takes after its first token."""

    def __init__(self, large: Any, small: Any, model: Any) -> None:
        self._large, self._small, self._model = large, small, model
        self._data = describe_tokenizer(large), describe_tokenizer(small)
        self._theirs, self._ours = map(spellings_in, self._data)

    def forced_rounds(self, messages: Any, prompt: list[int], answer: list[int]) -> int:
        """The drafter's own tokenizer and template are used, and none of our translation.

        A token of the target's can be drafted if the drafter's first choices cover its bytes.
        """
        import torch

        small, text = self._small, self._large.decode(answer, skip_special_tokens=True)
        if small.chat_template:
            opening = small.apply_chat_template(
                list(messages), add_generation_prompt=True, tokenize=False
            )
        else:  # it gets the questions and answers that a server gives it
            formats = self._data[0], chat.with_plain_turns(self._data[1])
            opening = chat.rewrite(self._large.decode(prompt).encode(), *formats).decode()
        head, ids = (small.encode(part, add_special_tokens=False) for part in (opening, text))
        guesses = self._model(torch.tensor([head + ids])).logits[0, len(head) - 1 : -1].argmax(1)
        right: list[bool] = []  # for each byte
        for token, guess in zip(ids, guesses.tolist(), strict=True):
            same = len(os.path.commonprefix([self._ours[token], self._ours[guess]]))  # noqa: RUF071
            right += [place < same for place in range(len(self._ours[token]))]
        ends = itertools.accumulate((len(self._theirs[token]) for token in answer), initial=0)
        return _rounds([b <= len(right) and all(right[a:b]) for a, b in itertools.pairwise(ends)])

    def assisted_rounds(self, prompt: list[int], answer: list[int]) -> int:
        """A greedy verify sees only the target's choices, so a stand-in replays those."""
        import torch
        import transformers

        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        config = transformers.LlamaConfig(vocab_size=len(self._large), num_hidden_layers=1, **sizes)
        stand_in, calls = transformers.LlamaForCausalLM(config).eval(), []
        text = torch.tensor(prompt + answer + [0] * 256)

        def replay(_module: Any, _inputs: Any, output: Any) -> None:
            end = output.past_key_values.get_seq_length() + 1
            calls.append(end)
            output.logits.zero_()[0].scatter_(1, text[end - output.logits.shape[1] : end, None], 1)

        stand_in.register_forward_hook(replay)
        self._model.generation_config.update(
            num_assistant_tokens=DEPTH,
            num_assistant_tokens_schedule="constant",
            assistant_confidence_threshold=0,
        )
        made = stand_in.generate(
            text[None, : len(prompt) + 1],
            assistant_model=self._model,
            tokenizer=self._large,
            assistant_tokenizer=self._small,
            max_new_tokens=len(answer) - 1,
            do_sample=False,
            eos_token_id=self._large.eos_token_id,
            pad_token_id=self._large.eos_token_id,
        )
        assert made[0].tolist()[: len(prompt + answer)] == prompt + answer
        return len(calls)


def _rounds(draftable: Sequence[bool]) -> int:
    place, rounds = 1, 0
    while place < len(draftable):
        place += 1 + len(list(itertools.takewhile(bool, draftable[place : place + DEPTH])))
        rounds += 1
    return rounds


def main() -> None:
    parts = {part.__name__: part for part in (speed, accept, offline)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("build/foreign-drafters"))
    parser.add_argument("--model", default=models.DEFAULT_MODEL)
    parser.add_argument("--drafters", nargs="+", default=DRAFTERS)
    parser.add_argument("--num-prompts", type=int, help="Default: 4 for speed, 10 for accept.")
    parser.add_argument("--max-prompt-tokens", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=1, help="For speed.")
    parser.add_argument("--temperature", type=float, default=0.0, help="For accept.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
