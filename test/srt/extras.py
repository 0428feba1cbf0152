"""In the rig's process: PARSE's pass and the DSpark head, against SGLang's own code."""

import os
import types
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from srt import rig, rounds

from sglang_spec.config.declare import ConfigError
from sglang_spec.policy.parse.prefixes import Piece
from sglang_spec.verify.judging import Suffix


def judge_on_both():
    """The scores of pieces, on the CPU backend and on FlashInfer's. Two have a graph's width."""
    from sglang_spec.srt.target.parse.judge import Judge

    worker, text, found = rig.scheduler.draft_worker, list(range(200, 231)), []
    pieces = [
        Piece(0, text[:20], text[1:21], [4, 11, 19]),
        Piece(20, text[20:25], text[21:26], [4]),
        Piece(25, text[25:29], text[26:30], []),
        Piece(29, text[29:30], [], []),  # the draft's last token, which is a segment of its own
    ]

    def scores(verify, batch):
        judge = Judge(rig.runner, verify, worker.hidden_states, Suffix([5, 6, 7], (8, 9), ()))
        return [x for piece in pieces for part in judge.run(batch, 1, piece) for x in part]

    def judge_once(batch):
        if not found:
            found.append(scores(worker.runner, batch))
            with rig.target("flashinfer", graphs=True) as verify:
                found.append(scores(verify, batch))
        return {}

    with mock.patch.object(worker.service, "judge", judge_once):
        rounds.serve([rounds.submit(range(100, 105 + n), 3, temperature=0) for n in range(2)])
    return found


def head_context_after(writes):
    """What the head keeps for each slot, after it was handed these (slots, seeds of features)."""
    head, size = rig.scheduler.draft_worker.head, rig.runner.model_config.hidden_size
    head._catch_up()
    head.reserve()
    for slots, seeds in writes:
        features = [torch.randn(size, generator=torch.Generator().manual_seed(s)) for s in seeds]
        output = types.SimpleNamespace(hidden_states=torch.stack(features))
        head.write(torch.tensor(slots), torch.tensor(seeds), output, torch.arange(len(slots)))
    head._catch_up()
    return head._drafting._context[1:9].float().numpy()


def memory_with_head(budget):
    """The bytes of the KV pool that SGLang would make of that budget, and those of the head."""
    runner, drafting = rig.runner, rig.scheduler.draft_worker.head._drafting
    from sglang.srt.model_executor.pool_configurator import create_memory_pool_configurator

    sizer = create_memory_pool_configurator(runner.kv_cache_configurator)
    tokens = sizer.calculate_pool_sizes(budget, runner.page_size).max_total_num_tokens
    pool = runner.token_to_kv_pool
    owners = (*pool.k_buffer, *pool.v_buffer), (drafting._context, drafting._last_turn)
    return [tokens * sum(buffer[0].nbytes for buffer in buffers) for buffers in owners]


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


def kv_move_variants():
    """The variants of SGLang's kernel that Triton would compile at launch, and while serving."""
    from sglang.kernels.ops.kvcache import cache_move
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.compiler import BaseBackend

    pool, variants = rig.runner.token_to_kv_pool, set()

    def launch(*args, **options):
        *values, upper = args
        kinds = (native_specialize_impl(BaseBackend, v, False, True, True) for v in values)
        variants.add((*kinds, upper, *options.items()))

    with (
        mock.patch.multiple(
            cache_move, _is_cpu=False, copy_all_layer_kv_cache_tiled=mock.DEFAULT
        ) as made,
        mock.patch.multiple(
            pool, use_native_move_kv_cache=False, _kv_copy_config=None, create=True
        ),
    ):
        made["copy_all_layer_kv_cache_tiled"].__getitem__.return_value = launch
        MHATokenToKVPool._init_kv_copy_and_warmup(pool)
        with rig.target("flashinfer") as verify:
            at_launch = set(variants)
            variants.clear()
            for count in range(1, verify.most_rows + 1):
                pool.move_kv_cache(*(torch.zeros(count, dtype=torch.int64) for _ in range(2)))
    return at_launch, variants


def blocks_with_logarithms(blocks):
    """Of a draw over so many of the kernel's blocks, from a distribution with a long tail."""
    from sglang_spec.verify import kernels

    probs = (1 / torch.arange(1.0, blocks * kernels.DRAW_BLOCK + 1) ** 2)[None] / 1.65
    settings = map(torch.tensor, ([3], [9], [2**30], [1.0], [0.0]))
    with mock.patch.object(kernels, "_exponential", wraps=kernels._exponential) as exact:
        kernels.draw(probs, *settings)
    return exact.call_count


def failed_launch(error, own_gib):
    """What a scheduler's start says of that error, on a GPU of 80 GiB of which one is free."""
    from sglang.srt.runtime_context import get_device

    from sglang_spec.srt import role

    memory = {"mem_get_info": (2**30, 80 * 2**30), "memory_reserved": own_gib * 2**30}
    answers = {name: mock.Mock(return_value=value) for name, value in memory.items()}
    with get_device().override(device="cuda"), mock.patch.multiple(torch.cuda, **answers):
        try:
            role.start(mock.Mock(side_effect=RuntimeError(error)), None, rig.runner.server_args)
        except (ConfigError, RuntimeError) as failure:
            return str(failure)
