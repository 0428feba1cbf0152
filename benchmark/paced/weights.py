"""On a real GPU: weights under which a model of the real size speaks the scripted language.

The layers have random weights that are too small to change anything, and they still take their
full time. Each word's embedding picks a column of the output head, which holds its logits.
"""

import functools
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .language import NEVER, VOCABULARY, Language
from .model import SHAPES, Model

_first_layers: dict[int, torch.nn.Module] = {}  # by the hidden size


def _share_weights(original: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    """So several large servers fit one GPU."""
    original(layer, *args, **kwargs)
    if layer.hidden_size == SHAPES["large"]["hidden_size"]:  # one such layer exceeds any cache
        first = _first_layers.setdefault(layer.hidden_size, layer)
        for own, shared in zip(layer.parameters(), first.parameters(), strict=True):
            own.data = shared.data


def _share_kv(original: Any, pool: Any) -> None:
    """Likewise. Each layer's weights push the last one's KV out of the cache."""
    layers = pool.layer_num
    pool.layer_num = 1 if layers == SHAPES["large"]["num_hidden_layers"] else layers
    original(pool)
    pool.k_buffer *= layers // pool.layer_num
    pool.v_buffer *= layers // pool.layer_num
    pool.layer_num = layers


def _teach(language: Language, original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    embedding, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    size = embedding.shape[1]
    is_small = size == SHAPES["small"]["hidden_size"]
    logits = language.drafter_logits if is_small else language.target_logits
    tokens = torch.arange(len(embedding), device=embedding.device)
    embedding[tokens, tokens % VOCABULARY] = 8
    model.model.norm.weight.data.fill_(size**-0.5)
    head[:, :VOCABULARY] = NEVER
    head[:VOCABULARY, :VOCABULARY] = torch.from_numpy(logits.T).to(head)


def install(model: Model) -> None:
    path = "sglang.srt.models.qwen3.Qwen3DecoderLayer.__init__"
    HookRegistry.register(path, _share_weights, HookType.AROUND)
    path = "sglang.srt.mem_cache.memory_pool.MHATokenToKVPool._create_buffers_normal"
    HookRegistry.register(path, _share_kv, HookType.AROUND)
    path = "sglang.srt.model_loader.weight_utils.initialize_dummy_weights"
    HookRegistry.register(path, functools.partial(_teach, Language(model.seed)), HookType.AROUND)
