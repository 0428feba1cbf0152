import random

from policy.drafter.toy import ToyDrafter, ToyTarget, chunks_of, random_text

START = random_text(random.Random(0), 100)


def having_read(text):
    drafter = ToyDrafter()
    target = ToyTarget(drafter)
    target.open(text)
    target.ask()
    drafter.run_all()
    return drafter, target


def test_kv_is_shared_only_within_a_session_and_a_salt():
    drafter, ours = having_read([*START, 1, 2])
    theirs = ToyTarget(drafter, 1)
    ours.open([*START, 3, 4])
    ours.open([*START, 3, 4], salt=7)
    theirs.open([*START, 3, 4])
    entries = [ours.entries[1], ours.entries[2], theirs.entries[0]]
    assert drafter.reqs["cached"][entries].tolist() == [100, 0, 0]


def test_the_same_text_needs_only_its_last_token_read_even_once_the_first_request_has_gone():
    drafter, target = having_read(START)
    target.open(START)
    target.send(closes=[0])
    drafter.deliver()
    drafter.device.give_back()
    target.ask()
    work = drafter.run_all()
    assert (chunks_of(work), work[0].lengths.tolist()) == ([], [100])
    assert target.trees[1] == target.trees[0]
