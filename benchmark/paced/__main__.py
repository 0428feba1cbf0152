"""Real servers at a GPU's pace: `make paced`, or `python -m benchmark.paced` in the repository.

Scheduler, plugin, sampler, transport and HTTP are the product's. Only the model's forward pass is
replaced, by scripted logits that can be read when a GPU would have finished them. So every figure
is simulated. A speedup is of decoding, over the device alone: plain decoding with no host time.

With --gpu, a server runs a model of the real size on this machine's GPU instead. Its figures then
stand over the same simulated baseline, and so show how far the simulation is off.

Only a round that chooses drafts has a gap, and at a large batch none may pay. To time the gap
there, make rows cheap: --batches 256 --device '{"row_s": 1e-5}'.
"""

import argparse
import json
import shlex
import sys
import tempfile
from pathlib import Path

import msgspec
import torch

from sglang_spec.cli import launch, plots
from sglang_spec.cli.arguments import checked, count, listed, token_count
from sglang_spec.cli.client import Client
from sglang_spec.cli.errors import CommandError
from sglang_spec.cli.terminal import say
from sglang_spec.config.declare import number

from . import targets, tenants, throughput
from .backends import BACKENDS
from .device import TARGET, Device
from .rig import Rig

# In the order in which they run. For some minutes after it has had users, a drafter keeps its
# passes short, which would lower the other figures.
EXPERIMENTS = {"targets": targets, "throughput": throughput, "tenants": tenants}


def _one_of(*names: str):
    def parse(text: str) -> str:
        if text not in names:
            raise ValueError(f"expected one of {', '.join(names)}, got {text!r}")
        return text

    return parse


def _target_device(text: str) -> Device:
    return msgspec.convert(msgspec.to_builtins(TARGET) | dict(json.loads(text)), Device)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmark.paced", description=__doc__)

    def adder(title: str):
        group = parser.add_argument_group(title)
        return lambda name, parse, default, text: group.add_argument(
            name, type=parse, default=default, help=f"{text} Default: {default or 'none'}."
        )

    sizes, positive = listed(number(int, 1, 256)), checked(number(float, 0.01, 3600))
    add = adder("all experiments")
    add("--run", listed(_one_of(*EXPERIMENTS)), "throughput", f"Any of {', '.join(EXPERIMENTS)}.")
    add("--out", Path, "build/paced", "The folder for a JSON file of each.")
    add("--plot", Path, None, "Where to draw the last of throughput and tenants.")
    add("--tokens", token_count, 256, "Of an answer.")
    add("--seed", int, "0", "Of the language and the prompts.")
    add("--prompt", checked(number(int, 2, 6000)), 1000, "Tokens.")
    add("--scale", positive, 1, "Slows both devices, so that the host counts for less.")
    add("--device", checked(_target_device), "{}", "JSON that changes the target's costs.")
    backend = f"The target's, and with --gpu the drafter's: {', '.join(BACKENDS)}."
    add("--backend", _one_of(*BACKENDS), "flashinfer", backend)
    add("--target-flags", checked(shlex.split), "", "More flags for the target.")
    add("--drafter-flags", checked(shlex.split), "", "More flags for the drafter.")
    add("--beside", listed(Path), (), "Other checkouts, whose servers take turns with ours.")
    add("--gpu", listed(_one_of("target", "drafter")), (), "The models that really run.")
    parser.add_argument("--hold", action="store_true", help="Measure only once stdin is closed.")
    add = adder("throughput")
    cases = throughput.CASES
    add("--cases", listed(_one_of(*cases)), "stock,on", f"Any of {', '.join(cases)}.")
    add("--batches", sizes, "1,16,64", "Requests at once.")
    add("--repeats", count, 3, "Of each batch.")
    add("--settle", checked(number(int, 0, 9)), "1", "Runs before those, which are not counted.")
    add = adder("tenants")
    add("--users", sizes, "1,4,32", "Of the drafter's own.")
    add("--allowances", listed(number(float, 0, 100)), "0,0.05,0.1,0.25,0.5", "Their slowdown.")
    add("--sweep-batch", checked(number(int, 1, 256)), 1, "The target's requests.")
    add = adder("targets")
    add("--targets", checked(number(int, 1, 60)), 16, "That share the drafter.")
    add("--requests", count, 256, "Of all targets together.")
    add("--seconds", positive, 30, "To measure for.")
    return parser.parse_args()


def _check_for_errors(rig: Rig) -> None:
    """A server survives its own errors by dropping drafts, which would pass for a low figure."""
    for server in rig.servers:
        status = Client(server.url).status() if server.running else None
        if status and status.counters.get("errors"):
            raise CommandError(f"A server counted errors, so the figures are void: {server.log}")


def _save(name: str, results: object, rig: Rig, args: argparse.Namespace) -> None:
    record = {
        "simulated": sorted({"target", "drafter"} - set(args.gpu)),
        "command": shlex.join(["python", "-m", "benchmark.paced", *sys.argv[1:]]),
        "host": torch.cpu.get_capabilities().get("cpu_name"),
        "launch_ms": rig.launch_ms(),
        "results": results,
    }
    rounded = json.loads(msgspec.json.encode(record), parse_float=lambda x: round(float(x), 4))
    (args.out / f"paced-{name}.json").write_text(json.dumps(rounded, indent=1) + "\n")


def main() -> None:
    args = _parse_arguments()
    if args.plot:
        plots.check(args.plot)
    args.out.mkdir(parents=True, exist_ok=True)
    rig = Rig(Path(tempfile.mkdtemp(prefix="paced-")), args)
    say(f"The servers' logs are in {rig.folder}", stderr=True)
    with launch.supervising(rig.servers):
        for name in (name for name in EXPERIMENTS if name in args.run):
            results = EXPERIMENTS[name].measure(rig, args)
            EXPERIMENTS[name].show(results)
            _check_for_errors(rig)
            _save(name, results, rig, args)
            if name == "throughput" and args.plot:
                throughput.draw(results, args.plot, is_real="target" in args.gpu)
            if name == "tenants" and args.plot:
                tenants.draw(results, rig, args.sweep_batch, args.plot)


if __name__ == "__main__":
    try:
        main()
    except CommandError as error:
        sys.exit(str(error))
