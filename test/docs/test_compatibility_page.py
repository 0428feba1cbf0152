import json
import pkgutil
import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "docs/compatibility.py"))


def test_the_page_is_current():
    assert SCRIPT["PAGE"].read_text() == SCRIPT["render"](), "run python docs/compatibility.py"


def test_every_test_and_option_that_it_names_exists():
    for test in SCRIPT["TESTS"]:
        file, *names = test.split("::")
        module = file.removesuffix(".py").replace("/", ".")
        assert callable(pkgutil.resolve_name(f"{module}:{'.'.join(names)}"))
    assert {feature[1] for feature in SCRIPT["FEATURES"]} <= {None, *SCRIPT["conflicts"]("1.0.1")}


@pytest.mark.parametrize(
    ("before", "outcomes", "word"),
    [
        (False, [""], "[run]"),
        (False, ["<skipped/>"], "not run"),
        (True, ["<skipped/>"], "[run]"),
        (True, ["", "<failure/>"], "not run"),
        (True, ["<error/>"], "not run"),
    ],
)
def test_only_a_pass_on_that_release_counts_as_run(monkeypatch, tmp_path, before, outcomes, word):
    test, name = SCRIPT["_RANDOM"], SCRIPT["_RANDOM"].partition("::")[2]
    (passed := tmp_path / "passed.json").write_text(json.dumps({"1.0.1": [test] * before}))
    monkeypatch.setitem(SCRIPT["cell"].__globals__, "PASSED", passed)
    case = '<testcase classname="test.serving.test_differential" name="{}[{}]">{}</testcase>'
    cases = "".join(case.format(name, *numbered) for numbered in enumerate(outcomes))
    (report := tmp_path / "report.xml").write_text(f"<testsuite>{cases}</testsuite>")
    SCRIPT["note_results"]("1.0.1", report)
    assert SCRIPT["cell"](None, test, "target", "1.0.1").startswith(word)
