"""Long-lived real servers, which all tests of this folder share: a launch takes most of a minute.

`target` and `drafter` are launched as the README has it. `tight_target` and `tight_drafter` have
pages, short prefill chunks and little KV, and talk gRPC with a token. They also take a GPU's
choices, such as the overlap scheduler and padded steps.
Set SGLANG_SPEC_CPU_AS_GPU=1 to have the first two do so.
"""

import contextlib
import json
import types

import pytest

from sglang_spec.cli import models
from sglang_spec.cli.servers import free_port
from sglang_spec.verify.device import AS_GPU_VARIABLE
from support import plugins, surface
from support.served import CORES, MEDIUM, SMALL, Served, eventually, role

TIGHT = ["--page-size", "4", "--chunked-prefill-size", "32", "--max-total-tokens", "512"]
# SGLang then admits more requests than fit, and so has to retract some.
TIGHT += ["--schedule-conservativeness", "0.01"]
# Requests that do not ask for PARSE must not notice it.
PARSE = ["--spectre-parse", "request", "--spectre-parse-rows", "96"]
PARSE += ["--spectre-parse-max-draft", "200"]
PARSE_GAP = 16


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("servers")


@pytest.fixture(scope="package")
def links():
    schemes = {"drafter": "zmq", "liar": "grpc", "tight": "grpc", "stranger": "zmq"}
    return types.SimpleNamespace(
        **{name: f"{scheme}://127.0.0.1:{free_port()}" for name, scheme in schemes.items()}
    )


@pytest.fixture(scope="package")
def launch(folder):
    with contextlib.ExitStack() as stack:

        def start(name, model, flags, core, as_gpu=None):
            models.download(model)
            if "target" in flags:
                flags = [*flags, "--spectre-cost-profile", str(folder / f"{name}-cost.json")]
            cores = CORES if core is None else [CORES[core]]
            # The model is here now, so the launch need not ask the Hub about each file.
            env = {"HF_HUB_OFFLINE": "1"} | plugins.environment(
                folder, "support.poison", "support.probes"
            )
            env["PROBES"] = str(folder / f"{name}.log")
            if as_gpu is not None:
                env[AS_GPU_VARIABLE] = str(int(as_gpu))
            options = {"log": folder / f"{name}.log", "env": env}
            return stack.enter_context(Served(model, flags, cores=cores, **options))

        yield start


def ready(*servers):
    for server in servers:
        server.wait_ready()
    return servers


@pytest.fixture(scope="package")
def model_flags(request):
    """A short window is quick to fill. The slow kits send 2,000 tokens."""
    window = 2560 if request.config.getoption("--slow") else 640
    return ["--context-length", str(window), "--enable-streaming-session", *surface.FLAGS]


@pytest.fixture(scope="package")
def trio(launch, links, model_flags):
    addresses = f"{links.drafter},{links.liar}"
    extras = [*model_flags, "--enable-custom-logit-processor"]
    parse = [*PARSE, "--spectre-parse-gap", str(PARSE_GAP)]
    return ready(
        launch("target", MEDIUM, [*role("target", addresses), *parse, *extras], 0),
        launch("drafter", SMALL, role("draft", links.drafter), -1),
        # With the overlap scheduler, SGLang's own penalties leave out the latest token.
        launch("plain", MEDIUM, extras, None, as_gpu=False),
    )


@pytest.fixture
def target(trio):
    eventually(lambda: trio[0].drafters_up() == 1)
    return trio[0]


@pytest.fixture
def drafter(trio):
    return trio[1]


@pytest.fixture
def plain(trio):
    return trio[2]


@pytest.fixture(scope="package")
def token_file(folder):
    (folder / "token").write_text("a-long-secret-that-no-log-may-show\n")
    return folder / "token"


@pytest.fixture(scope="package")
def foreign_calibration(folder):
    """Made with another model than the one that drafts here."""
    fields = {"version": 1, "model": MEDIUM, "draft_model": "org/another"}
    judging = {"threshold": 0.001, "gap": PARSE_GAP}
    (folder / "parse.json").write_text(json.dumps(fields | {"judging": judging}))
    return folder / "parse.json"


@pytest.fixture(scope="package")
def tight_pair(launch, links, token_file, foreign_calibration, model_flags):
    both = [*TIGHT, "--spectre-token-file", str(token_file)]
    target = [*role("target", f"{links.tight},{links.stranger}"), *both, *PARSE, *model_flags]
    target += ["--spectre-parse-calibration", str(foreign_calibration)]
    drafter = [*role("draft", links.tight), *both, "--spectre-draft-kv-share", "0.5"]
    return ready(
        launch("tight-target", MEDIUM, target, 0, as_gpu=True),
        launch("tight-drafter", SMALL, drafter, -1, as_gpu=True),
    )


@pytest.fixture
def tight_target(tight_pair):
    eventually(tight_pair[0].drafters_up)
    return tight_pair[0]


@pytest.fixture
def tight_drafter(tight_pair):
    return tight_pair[1]
