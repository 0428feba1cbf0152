import shutil
from pathlib import Path

from sglang_spec.cli.calibrate.journal import Journal
from sglang_spec.cli.generate import Request


def test_a_journal_of_the_first_release_still_has_its_answers(tmp_path):
    path = shutil.copy(Path(__file__).with_name("data") / "journal-v1.jsonl", tmp_path)
    journal = Journal(Path(path), ("large", "small", {"gap": 16}))
    entry = journal.get(Request("b", [1, 2], 8, custom_params={"spectre_parse": "audit"}))
    assert (entry.tokens, entry.report, entry.decode_s) == ([3, 4], {"passes": 1}, 0.5)
    assert journal.get(Request("b", [1, 2], 8)) is None
