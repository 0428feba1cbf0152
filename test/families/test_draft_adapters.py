"""A drafter's adapter drafts for the target that it is named for, and for nobody else.

The target is the drafter's model with that adapter, so drafts are right only if they use it.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from families.answers import CHAINS, ask
from families.servers import SMALL_POOL, drafter_of, target_of
from sglang_spec.cli.servers import HOST, ServerError, free_port
from sglang_spec.verify.device import AS_GPU_VARIABLE
from support import tiny_models
from support.served import Served, eventually, role

ADAPTED = {"lora_path": "own"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    model = tiny_models.qwen3(folder / "model")
    tuned, _ = tiny_models.adapter_for(model, folder / "tuned", rank=8, spread=0.3)
    other, _ = tiny_models.adapter_for(model, folder / "other", rank=4, spread=0.3)
    (folder / "token").write_text("chat a-long-secret-for-this-test\n")
    return folder, model, tuned, other


@pytest.fixture(scope="module")
def pair(files):
    folder, model, tuned, other = files
    token, link = ["--spectre-token-file", str(folder / "token")], f"zmq://{HOST}:{free_port()}"
    flags = ["--lora-paths", f"tuned={tuned}", f"users={other}", "--max-loras-per-batch", "3"]
    flags += ["--spectre-draft-adapter", "chat=tuned", "--spectre-draft-weights", "stored"]
    with (
        drafter_of(model, link, folder, *flags, *token, env={AS_GPU_VARIABLE: "1"}) as drafter,
        target_of(model, drafter, folder, "--lora-paths", f"own={tuned}", *token) as target,
        target.settings(**CHAINS),
    ):
        yield target, drafter
        for server in (target, drafter):
            assert not server.status()["counters"]["errors"]
            server.assert_nothing_leaked()


def hit_rate(target):
    """Of greedy drafts, once there are enough."""
    _, risen = target.repeat_until(
        lambda risen: risen["draft_tokens.accepted"] + risen["draft_tokens.rejected"] > 20,
        lambda: target.generate(list(range(500, 530)), 48, ADAPTED, ignore_eos=True),
    )
    right, wrong = (risen[f"position_tokens.1.{word}"] for word in ("accepted", "rejected"))
    return right / (right + wrong)


def test_only_the_target_that_it_is_named_for_gets_it(pair):
    target, drafter = pair
    assert hit_rate(target) == 1
    assert target.status()["drafters"][0]["model"].endswith("+tuned")
    for setting, is_used in {"search=tuned": False, "tuned": True, "tuned,chat=": False}.items():
        with drafter.settings(draft_adapter=setting):
            assert hit_rate(target) == 1 if is_used else hit_rate(target) < 0.5, setting


def test_its_drafts_ride_in_the_users_steps_and_change_none_of_their_answers(pair):
    target, drafter = pair
    cases = [(1, {}), (2, {"lora_path": "users"})]
    alone = [ask(drafter, *case) for case in cases]

    def rides():
        with ThreadPoolExecutor(1) as pool, drafter.counting() as risen:
            rate = pool.submit(hit_rate, target)
            while not rate.done():
                assert [ask(drafter, *case) for case in cases] == alone
        assert rate.result() == 1
        return risen["drafter_steps.shared"]

    eventually(rides)


def test_swapping_and_unloading_lose_no_request(pair, files):
    (target, drafter), new = pair, {"lora_name": "draft-new"}
    expected = ask(target, 0, ADAPTED)[0]
    with ThreadPoolExecutor(1) as pool, drafter.settings(draft_adapter=""):
        answers = pool.submit(lambda: [ask(target, 0, ADAPTED)[0] for _ in range(12)])
        while not answers.done():
            drafter.admin("/load_lora_adapter", new | {"lora_path": files[2]})
            drafter.admin("/spectre", {"draft_adapter": "draft-new"})
            eventually(
                lambda: [peer["adapter"] for peer in drafter.status()["targets"]] == ["draft-new"]
            )
            drafter.admin("/unload_lora_adapter", new)
            assert drafter.status()["draft_adapters"] == {}
    assert answers.result() == [expected] * 12


def test_the_drafters_users_can_neither_see_nor_select_one(pair, files):
    _, drafter = pair
    for name in ("later", "draft-early"):
        drafter.admin("/load_lora_adapter", {"lora_name": name, "lora_path": files[2]})
    with drafter.settings(draft_adapter="later"):
        pass  # it has learnt what it has learnt, so it stays hidden
    assert [card["id"] for card in drafter.get("/v1/models").json()["data"]][1:] == ["users"]
    assert not drafter.as_admin(
        "/load_lora_adapter", {"lora_name": "later", "lora_path": files[2]}
    ).ok
    drafter.admin("/unload_lora_adapter", {"lora_name": "later"})
    refusals = set()
    with drafter.allowing_tracebacks():  # as SGLang logs for any adapter that it refuses
        for name in ("tuned", "later", "draft-early", "unknown"):
            assert drafter.get(f"/v1/models/{name}").status_code == 404
            chat = {"model": f"base:{name}", "messages": [{"role": "user", "content": "Hi"}]}
            assert drafter.post("/v1/chat/completions", chat).status_code == 400
            refusals.add(
                drafter.post("/generate", {"text": ["a", "b"], "lora_path": ["users", name]}).text
            )
        drafter.status()
    assert len(refusals) == 1
    assert "no such adapter" in refusals.pop()


@pytest.mark.parametrize(
    ("setting", "cause"), [("missing", "not loaded"), ("a=tuned,a=users", "one adapter for 'a'")]
)
def test_a_bad_choice_is_refused(pair, setting, cause):
    response = pair[1].as_admin("/spectre", {"draft_adapter": setting})
    assert (response.status_code, cause in response.text) == (400, True)
    assert pair[1].status()["settings"]["draft_adapter"] == "chat=tuned"


@pytest.mark.slow
def test_one_that_is_not_loaded_stops_the_launch(files, tmp_path):
    flags = [*role("draft", f"zmq://{HOST}:{free_port()}"), "--spectre-draft-adapter", "tuned"]
    with (
        Served(files[1], [*flags, *SMALL_POOL], log=tmp_path / "log") as server,
        pytest.raises(ServerError),
    ):
        server.wait_ready()
    assert "'tuned' is not loaded" in server.log.read_text()
