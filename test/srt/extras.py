"""PARSE's pass and DSpark's checkpoints, against SGLang's own GPU code in the rig's process."""

import os
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from srt import rig
from srt.rounds import _next_batch, _run, _submit

from sglang_spec.config.declare import ConfigError
from sglang_spec.policy.prefixes import Piece
from sglang_spec.verify.judging import Suffix


def judge_on_both():
    """The scores of two pieces, on the CPU backend and on FlashInfer's. One is a graph's width."""
    from sglang_spec.srt.parse.judge import Judge

    scheduler, worker = rig.scheduler, rig.scheduler.draft_worker
    for number in range(2):
        _submit(scheduler, number, {"temperature": 0})
    _run(scheduler, _next_batch(scheduler))
    batch, text = _next_batch(scheduler), list(range(200, 230))
    pieces = [
        Piece(0, text[:20], text[1:21], [4, 11, 19]),
        Piece(20, text[20:25], text[21:26], [4]),
    ]

    def scores(step):
        judge = Judge(rig.runner, step, worker.tap, Suffix([5, 6, 7], (8, 9), ()))
        return [x for piece in pieces for part in judge.run(batch, 1, piece) for x in part]

    ours = scores(worker.step)
    with rig.on_gpu("flashinfer", graphs=True) as step:
        theirs = scores(step)
    while batch:
        _run(scheduler, batch)
        batch = _next_batch(scheduler)
    return ours, theirs


def load_in_sglang(folder):
    """The largest difference between each of SGLang's parameters and the file's tensor."""
    from sglang.srt.models.dspark import Qwen3DSparkModel
    from transformers import AutoConfig

    # In its default mode SGLang builds no confidence head, and skips those weights in silence.
    with mock.patch.dict(os.environ, {"SGLANG_RAGGED_VERIFY_MODE": "compact"}):
        model = Qwen3DSparkModel(AutoConfig.from_pretrained(folder))
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    state = load_file(Path(folder, "model.safetensors"))
    model.load_weights(state.items())
    joined = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}

    def stored(name):
        module = name.split(".")[-2]
        return torch.cat([state[name.replace(module, p)] for p in joined.get(module, (module,))])

    return {n: float((w - stored(n)).abs().max()) for n, w in model.named_parameters()}


def refusal_of_head(folder):
    from sglang_spec.srt.target.head import HeadServer

    try:
        HeadServer(rig.runner, folder, leader=True)
    except ConfigError as error:
        return str(error)
