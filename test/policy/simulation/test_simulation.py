"""The policies' tests lean on the made-up text and on the bound, so those are held too."""

import random

import numpy as np
import pytest
from policy.simulated import scenario
from policy.simulation.bound import Ideal
from policy.simulation.language import VOCAB_SIZE, Language, Script
from policy.simulation.scenario import linear_profile

from sglang_spec.config.options import Options
from sglang_spec.policy.target.known_text import KnownText
from sglang_spec.policy.target.requests import RequestTable, TargetReq
from sglang_spec.protocol.remote_reqs import LOOKUP


def test_the_made_up_text_has_the_hit_rate_and_the_lookup_share():
    script, hits, looked_up = Script(Language(0.7, 0.3), 200, 2000, random.Random(0)), 0, 0
    table = RequestTable(1, VOCAB_SIZE)
    entries = np.array([table.admit(TargetReq(np.array(script.text[:200]), 200, 2200))])
    known, options = KnownText(table, 64), Options()
    for position, token in list(enumerate(script.text))[200:]:
        hit = script.candidates(position - 1, script.text[position - 1])[0][0] == token
        hits += hit
        known.take_in(entries, options)
        known.propose(entries, options)
        chain = table.likeliest_chain(0, LOOKUP)
        looked_up += bool(hit and chain and chain[0][0] == token)
        table.append(0, [token])
    assert hits / 2000 == pytest.approx(0.7, abs=0.01)
    assert looked_up / hits == pytest.approx(0.3, abs=0.07)


def test_where_rows_are_free_the_bound_of_a_chain_is_a_geometric_series():
    options = {"num_steps": 3, "tree": "off"}
    case = scenario(target=linear_profile(0.1, 0), options=options, tokens=3000)
    expected = sum(0.75**k for k in range(4))
    assert Ideal(case).run().tokens_per_s * 0.1 == pytest.approx(expected, rel=0.04)
