"""SGLang's own test kits for speculative servers, on our pair.

Its accuracy and speed kits are left out, because they download data sets and are sized for a GPU.
So are those for hidden states and sampling masks, which a target refuses.
"""

import types
import unittest
from unittest import mock

import pytest
from sglang.test.kits import radix_cache_server_kit
from sglang.test.kits import spec_server_kits as kits
from sglang.test.server_fixtures.spec_eagle_fixture import SpecEagleServerBase
from transformers import AutoTokenizer


def slow(test):
    """Marks our copy, and leaves SGLang's function alone."""

    @pytest.mark.slow
    def copy(self):
        test(self)

    return copy


class TestKits(
    kits.SpecCorrectnessKit,
    kits.SpecLogprobKit,
    kits.SpecPenaltyKit,
    kits.SpecFeatureKit,
    kits.SpecGrammarKit,
    unittest.TestCase,
):
    # A busy CPU has little compute to spare for drafts, and these tests send five at once.
    acc_length_thres = batch_accept_len_thres = 1.1
    logprob_match_delta = 1e-4  # SGLang allows 0.5

    run_decode = SpecEagleServerBase.run_decode
    send_request = SpecEagleServerBase.send_request
    send_requests_abort = SpecEagleServerBase.send_requests_abort

    test_acc_length = slow(kits.SpecCorrectnessKit.test_acc_length)
    test_eos_token = slow(kits.SpecCorrectnessKit.test_eos_token)
    test_logprob_match = slow(kits.SpecLogprobKit.test_logprob_match)
    test_logprob_mixed = slow(kits.SpecLogprobKit.test_logprob_mixed)
    test_request_abort = slow(kits.SpecFeatureKit.test_request_abort)

    def test_radix_attention(self):
        """With a smaller tree: the kit's own has 100,000 tokens, half an hour's work for a core."""
        smaller = mock.Mock(return_value=radix_cache_server_kit.gen_radix_tree(20, 12))
        with mock.patch.object(radix_cache_server_kit, "gen_radix_tree", smaller):
            super().test_radix_attention()

    @pytest.fixture(autouse=True)
    def _pair(self, target):
        self.base_url, self.model = target.url, target.model
        self.tokenizer = AutoTokenizer.from_pretrained(target.model)
        self.process = types.SimpleNamespace(poll=target.check_alive)
