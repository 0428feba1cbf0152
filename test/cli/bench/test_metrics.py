import pytest

from sglang_spec.cli.bench.metrics import busy_share, measure
from sglang_spec.cli.generate import Answer, Request


def answer(sent, times, tokens=1, first_tokens=1, **meta_info):
    arrivals = [(times[0], first_tokens), *((time, tokens) for time in times[1:])]
    ids = [0] * sum(n for _, n in arrivals)
    return Answer(Request("r", [0] * 10, 99), sent, arrivals, ids, "", meta_info)


def test_decoding_is_timed_from_the_first_chunk_and_leaves_its_tokens_out():
    metrics = measure([answer(0, [5, 6, 7], tokens=3, first_tokens=4)])
    assert metrics.decode_tokens_per_s == metrics.user_tokens_per_s == 3
    assert metrics.tokens_per_s == 10 / 7
    assert metrics.ttft_s.median == 5
    assert [metrics.tpot_s.median, metrics.itl_s.p99] == pytest.approx([1 / 3, 1 / 3])


@pytest.mark.parametrize("prefill_s", [5, 500])
@pytest.mark.parametrize("reported_late", [False, True])
def test_a_neighbours_prefill_slows_the_user_but_not_decoding(prefill_s, reported_late):
    after = [10 + prefill_s + step for step in range(12)]
    running = answer(0, [*range(11), *after[1:]] if not reported_late else [*range(11), *after])
    newcomer = answer(9.9, [after[0] + 0.5, *after[1:]] if reported_late else after)
    metrics = measure([running, newcomer])
    # Ten steps of one request and ten of two, of a second each, give or take a step.
    assert metrics.decode_tokens_per_s == pytest.approx(1.5, abs=0.03)
    assert metrics.user_tokens_per_s < 0.95


def test_a_request_in_the_queue_holds_nobody_up():
    metrics = measure([answer(0, range(1, 12)), answer(0, range(20, 31))])
    assert (metrics.decode_tokens_per_s, metrics.decode_coverage) == (1, 1)


def test_decoding_that_was_mostly_held_up_is_not_claimed_unless_the_cache_is_warm():
    answers = [answer(0, range(11)), *(answer(n, [n + 0.5]) for n in range(8))]
    assert measure(answers).decode_tokens_per_s is None
    warm = measure(answers, warm_cache=True)
    assert (warm.decode_tokens_per_s, warm.tokens_per_s, warm.ttft_s) == (1, None, None)


def test_time_with_several_requests_in_flight_is_busy_once():
    answers = [answer(-2, [1]), answer(3, [6]), answer(4, [5]), answer(9, [12]), answer(11, [13])]
    assert busy_share(answers, 0, 10) == 0.5


def test_accept_length_counts_requests_that_got_no_draft():
    drafted, plain = answer(0, [1, 2, 3], tokens=4, spec_verify_ct=2), answer(0, [1, 2, 3])
    assert measure([drafted]).accept_length == 4
    assert measure([drafted, plain]).accept_length == 2.5
    assert measure([plain]).accept_length is None
