"""In the rig's process: the cost profile of a GPU whose steps take what a formula says."""

import contextlib
import itertools
import json
import types
from pathlib import Path
from unittest import mock

from srt import rig

from sglang_spec.policy.cost import CostModel, padded_widths
from sglang_spec.srt.releases import version
from sglang_spec.srt.step import graphs, profile
from sglang_spec.srt.step.ranks import Ranks

WIDTHS = padded_widths(32)


def _seconds(counts, context):
    """As with FlashInfer's graphs, whose tile leaps once a step has more than a few drafts."""
    width = next(width for width in WIDTHS if width >= max(counts))
    requests = graphs.graph_size(len(counts), width)
    is_large = (requests * (width - 1) + 1) * 4 > 64
    per_key = 4e-8 + 1e-7 * is_large + 1e-9 * width
    return 0.004 + 2e-5 * requests * width + per_key * len(counts) * context


@contextlib.contextmanager
def _gpu(noise):
    """`noise` has the seconds that are added to each step of one row, in turn."""
    noise = itertools.chain(noise, itertools.repeat(0.0))

    def run(_profiler, shape):
        return _seconds(*shape) + (next(noise) if shape == ((1,), 1) else 0)

    sizes = sorted({graphs.graph_size(requests, 32) for requests in range(1, 17)})
    with (
        mock.patch.object(profile._Profiler, "_run", run),
        mock.patch.object(rig.runner, "decode_cuda_graph_runner", mock.Mock(capture_bs=sizes)),
    ):
        yield types.SimpleNamespace(
            model_runner=rig.runner, width=32, usual_width=32, widths=WIDTHS
        )


def forecasts(folder, steps):
    """For each (requests, width, context): the time that the profile gives, over the true one."""
    with _gpu(()) as gpu:
        cost = CostModel(profile.load_or_measure(gpu, Ranks(), f"{folder}/cost.json", 512), WIDTHS)
    return [cost.time([c] * n, [w - 1] * n) / _seconds((w,) * n, c) for n, w, c in steps]


def launch(folder, noisy_steps, *, is_named=False):
    """The time of one row in the profile that a launch takes, and in the file that it leaves."""
    path = Path(folder, "cost.json")
    with _gpu([0.02] * noisy_steps) as gpu, mock.patch.object(profile, "_default_path") as default:
        default.return_value = path
        taken = profile.load_or_measure(gpu, Ranks(), str(path) if is_named else None, 512)
    return taken.seconds[0], path.exists() and json.loads(path.read_text())["seconds"][0]


def is_taken(stored, folder, backend=None, **options):
    """Whether a target would use that profile, had it been written here, for this model."""
    own = contextlib.nullcontext(rig.scheduler.draft_worker.runner)
    with rig.target(backend, **options) if backend else own as verify:
        key = profile._key(verify)
        stored["key"] |= {name: key[name] for name in ("model", "hardware", "attention")}
        stored["key"]["software"] = stored["key"]["software"].replace("0.5.23", version.installed())
        (path := Path(folder, "cost.json")).write_text(json.dumps(stored))
        with (
            mock.patch.object(profile, "__version__", "9.0"),
            mock.patch.object(profile._Profiler, "_run", return_value=1.0),
        ):
            return profile.load_or_measure(verify, Ranks(), str(path)).seconds == stored["seconds"]


def fence_after_a_trial():
    """What a measured step leaves for SGLang to fence its first writes with."""
    with rig.target("fa3", graphs=[1]) as verify:
        rig.runner.shared_read_done_event = "set by a graph"
        profile._Profiler(verify, Ranks(), 8)._time(((2,), 1))
        return rig.runner.shared_read_done_event
