"""What `train drafter` gains. Run `answers` first. Every stage but `speed` goes on after a kill."""

import argparse
import dataclasses
import functools
import itertools
import json
import os
import secrets
from pathlib import Path

import torch

from sglang_spec.cli import cores, launch, load, models, plots
from sglang_spec.cli import main as cli
from sglang_spec.cli.bench import table
from sglang_spec.cli.bench.arms import Arm, Endpoint
from sglang_spec.cli.bench.runner import Benchmark
from sglang_spec.cli.bench.sample import SampleSettings, sample
from sglang_spec.cli.client import ADMIN_KEY_VARIABLE, Client
from sglang_spec.cli.generate import Request
from sglang_spec.cli.prompts import read_prompts
from sglang_spec.cli.servers import HOST, Server, free_port
from sglang_spec.cli.terminal import say, show_table
from sglang_spec.cli.train import drafter
from sglang_spec.training import adapter
from sglang_spec.training.loop import Schedule

TARGET, BASE = models.DEFAULT_MODEL, "HuggingFaceTB/SmolLM2-135M"
# For each, the numbers of answers after which its curves have a point.
DRAFTERS = {
    BASE: (0, 15, 45, 90, 180),
    models.DEFAULT_DRAFT_MODEL: (0, 15, 45, 90, 180),
    "ibm-granite/granite-4.0-350m": (0, 15, 45, 90),
}
TASKS = {"maths": "Maths", "chat": "Mixed chat"}
ANSWERS, ANSWER_TOKENS = 200, 128
SMALL_POOL = ["--max-total-tokens", "4096"]


def questions(data: Path) -> dict[str, list[str]]:
    """The chat is Spec-Bench without its maths and RAG, and with short articles, and HumanEval."""

    def rows(name: str) -> list[dict]:
        return list(map(json.loads, (data / name).read_text().splitlines()))

    chat = [
        row["turns"][0][: 600 if row["category"] == "summarization" else None]
        for row in rows("spec_bench_dev.jsonl")
        if row["category"] not in ("rag", "math_reasoning")
    ]
    chat += [row["prompt"] for row in rows("humaneval.jsonl")]
    maths = [row["question"] for row in rows("gsm8k_train.jsonl")]
    return {"maths": maths[:ANSWERS], "chat": chat[:ANSWERS]}


def answers(args: argparse.Namespace) -> None:
    encode, flags = models.Tokenizer(TARGET).encode, ["--max-total-tokens", "24000"]
    with Server(TARGET, flags, log=args.out / "logs/plain.log") as server:
        server.wait_ready()
        for task, asked in questions(args.data).items():
            if not (log := args.out / f"{task}.jsonl").exists():
                chats = [[{"role": "user", "content": text}] for text in asked]
                requests = [Request(task, encode(chat), ANSWER_TOKENS) for chat in chats]
                replies = zip(chats, load.ask(Client(server.url), requests, 64), strict=True)
                records = ({"messages": chat, "response": reply.text} for chat, reply in replies)
                log.write_text("\n".join(map(json.dumps, records)))


def command(out: Path, model: str, task: str, name: str, *flags: str) -> list[str]:
    words = ["train", "drafter", "--model", TARGET, "--draft-model", model, *flags]
    return [*words, "--prompts", str(out / f"{task}.jsonl"), "--output", str(out / name)]


def examples_of(options: argparse.Namespace) -> tuple:
    """Those that the command would train on, and hold out."""
    return drafter.split(drafter.examples_from(read_prompts(options.prompts), options))


def tasks(args: argparse.Namespace) -> None:
    """An adapter for maths, and one that goes on from it with chat. Both are tried on both."""
    first, second = args.out / "maths", args.out / "maths-then-chat"
    for words in (
        command(args.out, BASE, "maths", first.name),
        command(args.out, BASE, "chat", second.name, "--go-on", str(first)),
    ):
        if not Path(words[-1], "report.json").exists():
            cli.main(words)
    student = adapter.AdaptedModel.with_adapter_from(adapter.load_model(BASE, args.device), second)
    rows = []
    for task, title in TASKS.items():
        _, testing = examples_of(cli.build_parser().parse_args(command(args.out, BASE, task, "")))
        rates = (student.hit_rate_with(folder, testing) for folder in (None, first, second))
        rows.append([title, *(f"{rate:.1%}" for rate in rates)])
    show_table("Hit rate", ("Held out", "No adapter", first.name, second.name), rows)


def curve(
    options: argparse.Namespace, counts: tuple[int, ...], device: torch.device
) -> list[tuple]:
    """Along a single pass, so the rate has not come down before the last point."""
    training, testing = examples_of(options)
    torch.manual_seed(options.seed)
    model = adapter.load_model(options.draft_model, device)
    student = adapter.AdaptedModel.with_new_adapter(model, options.rank, options.modules)
    schedule = Schedule(counts[-1], 1, options.learning_rate, options.seed)
    trainer, points = adapter.AdapterTrainer(student, training, schedule), []
    for count in counts:
        while trainer.step < count:
            trainer.take_step()
        points.append((count, student.hit_rate(testing)))
    return points


def curves(args: argparse.Namespace) -> None:
    done = {}
    for model, task in itertools.product(args.drafters, TASKS):
        if not (file := args.out / f"curve-{Path(model).name}-{task}.json").exists():
            models.download(model)
            options = cli.build_parser().parse_args(command(args.out, model, task, ""))
            file.write_text(json.dumps(curve(options, DRAFTERS[model], args.device)))
        done[model, task] = json.loads(file.read_text())
        say(f"{model}, {task}: " + ", ".join(f"{n}: {x:.1%}" for n, x in done[model, task]))
    with plots.figure_at(args.out / "adapters.png") as figure:
        panels = figure.subplots(1, len(TASKS), sharey=True)
        for axes, (task, title) in zip(panels, TASKS.items(), strict=True):
            for model in args.drafters:
                counts, rates = zip(*done[model, task], strict=True)
                axes.plot(counts, [100 * x for x in rates], "o-", label=Path(model).name)
            axes.set(title=title, xlabel="Answers trained on")
            axes.grid(alpha=0.3)
        panels[0].set_ylabel("Hit rate on held-out answers (%)")
        panels[0].legend(loc="lower right")


def speed(args: argparse.Namespace) -> None:
    """The untrained drafter has no LoRA flags, so all that they cost counts against the adapter."""
    flags = {"model_flags": SMALL_POOL, "target_flags": ["--spectre-lookup", "off"]}
    setup = launch.Launch(TARGET, BASE, cores.choose(), args.out / "logs", **flags)
    adapted = ["--lora-paths", f"draft-1={args.adapter}", "--spectre-draft-adapter", "draft-1"]
    key = os.environ[ADMIN_KEY_VARIABLE] = secrets.token_hex()
    adapted += ["--admin-api-key", key]
    drafters, links = [], []
    for name, own in (("untrained", []), ("trained", adapted)):
        links.append(link := f"zmq://{HOST}:{free_port()}")
        changes = {"link": link, "logs": setup.logs / name, "drafter_flags": [*SMALL_POOL, *own]}
        drafters.append(Endpoint.of(name, dataclasses.replace(setup, **changes).drafter()))

    def use(chosen: Endpoint) -> None:
        for one in drafters:
            one.client.configure({"state": "on" if one is chosen else "paused"})

    target = Endpoint.of("target", setup.target(",".join(links)))
    arms = [
        Arm("plain", "baseline", Endpoint.of("plain", setup.plain())),
        *(Arm(d.name, "variant", target, [d], before=functools.partial(use, d)) for d in drafters),
    ]
    unseen, encode = read_prompts(args.data / "gsm8k_test.jsonl"), models.Tokenizer(TARGET).encode
    requests = sample(unseen, args.num_prompts, encode, SampleSettings(args.seed, 64))
    options = {"repeats": args.repeats, "idle_s": 0, "output": args.out / "speed.json"}
    table.show(Benchmark(arms, [load.Load()], requests, **options).run(), counters=False)


def main() -> None:
    stages = {stage.__name__: stage for stage in (answers, tasks, curves, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=stages)
    text = "Has gsm8k_train.jsonl, gsm8k_test.jsonl, humaneval.jsonl and spec_bench_dev.jsonl."
    parser.add_argument("--data", type=Path, default=Path(), help=text)
    parser.add_argument("--out", type=Path, default=Path("build/adapters"))
    text = "The one that `speed` times."
    parser.add_argument("--adapter", type=Path, default=Path("build/adapters/maths"), help=text)
    parser.add_argument("--drafters", nargs="+", choices=DRAFTERS, default=list(DRAFTERS))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--num-prompts", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    stages[args.stage](args)


if __name__ == "__main__":
    main()
