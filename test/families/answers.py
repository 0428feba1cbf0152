"""Holds a target's answers against its own with speculation paused, and against transformers."""

import random

import torch
import transformers

from support.served import at_once, eventually

SAMPLINGS = ({}, {"temperature": 0.8, "sampling_seed": 7, "top_p": 0.9}, {"frequency_penalty": 0.5})
# A tiny drafter is no faster than its target, so the policy must be told to wait for it.
CHAINS = {"mode": "ordinary", "verify_budget": "full"}
TREES = {"mode": "ordinary", "verify_budget": "auto"}


def ask(server, case, fields=None):
    """Logprobs are compared too: they show a wrong bit long before a token changes."""
    rng = random.Random(case)
    prompt = [rng.randrange(100, 49000) for _ in range(rng.randint(3, 60))]
    fields = {"return_logprob": True, **(fields or {})}
    params = SAMPLINGS[case % len(SAMPLINGS)]
    reply = server.generate(prompt, rng.randint(12, 20), fields, ignore_eos=True, **params)
    meta = reply["meta_info"]
    return (reply["text"], meta["output_token_logprobs"]), meta.get("spec_num_correct_drafts", 0)


def assert_drafts_change_nothing(server, front=None, cases=range(5)):
    """`front` takes the requests, if the server itself does not."""

    def ask_all():
        return zip(*at_once(lambda case: ask(front or server, case), cases), strict=True)

    with server.settings(state="paused"):
        expected, accepted = ask_all()
    assert not any(accepted)

    def is_drafted_for():
        """On a crowded machine, a short answer can end before the drafter has read its prompt."""
        server.flush()
        with server.counting() as risen:
            actual, accepted = ask_all()
        assert actual == expected
        return sum(accepted) >= len(cases) and risen["draft_tokens.rejected"]

    for settings in (CHAINS, TREES):
        with server.settings(**settings):
            eventually(is_drafted_for)


def assert_computes_what_transformers_does(server, changes=None, **fields):
    """`changes` are what the adapter that `fields` name adds to each weight."""
    tokens = torch.arange(1000, 1040)
    fields |= {"return_logprob": True, "logprob_start_len": 0}
    meta = server.generate(tokens.tolist(), 1, fields)
    actual = torch.tensor([entry[0] for entry in meta["meta_info"]["input_token_logprobs"][1:]])
    model = transformers.AutoModelForCausalLM.from_pretrained(server.model, dtype=torch.float32)
    with torch.no_grad():
        for name, change in (changes or {}).items():
            model.get_parameter(name).add_(change)
        logprobs = model(tokens[None, :-1]).logits[0].log_softmax(1)
    # The median, since rounding to bf16 can send a token to another expert.
    assert (actual - logprobs.gather(1, tokens[1:, None])[:, 0]).abs().median() < 0.04
