import pkgutil

import pytest
import torch

from sglang_spec.srt.patches import PATCHES
from sglang_spec.srt.sampling import grammars

# Strict thinking's mask is a backend's own, and SGLang cannot apply it on a CPU.
MASKS = [
    p.target for p in PATCHES if p.hook.endswith(":keep_a_token") and "Backend" not in p.target
]


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("target", MASKS)
def test_only_a_row_with_no_token_left_gets_its_grammars_back(monkeypatch, target, on_gpu):
    """Token 2 ends an answer and is held back. The first row's grammar allows nothing else."""
    monkeypatch.setattr(grammars, "is_asynchronous", lambda _: on_gpu)
    logits = torch.ones(2, 32).index_fill(1, torch.tensor(2), -torch.inf)
    mask = torch.tensor([[0b100], [0b110]], dtype=torch.int32)
    if "outlines" in target:
        mask = (mask >> torch.arange(32)) & 1 == 0
    grammar = [None] * ("XGrammarGrammar." in target)
    with torch.compiler.set_stance("force_eager"):
        grammars.keep_a_token(pkgutil.resolve_name(target), *grammar, logits, mask)
    assert logits.isfinite().nonzero().tolist() == [[0, 2], [1, 1]]
    assert logits[1, 1] == 1
