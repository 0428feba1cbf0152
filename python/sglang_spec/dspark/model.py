"""The head. Its modules bear DeepSpec's names, so that its state is the checkpoint."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sglang_spec.dspark.config import HeadConfig

Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, [..., 1, head_dim]


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    turned = torch.addcmul(x * rotation[0], x.roll(x.shape[-1] // 2, -1), rotation[1])
    return turned.to(x.dtype)


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))  # autocast leaves the two apart


class Attention(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self._size, width, bias = config.head_dim, config.hidden_size, config.attention_bias
        self.q_proj = nn.Linear(width, config.num_attention_heads * self._size, bias)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * self._size, bias)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * self._size, bias)
        self.o_proj = nn.Linear(config.num_attention_heads * self._size, width, bias)
        self.q_norm = Norm(self._size, config.rms_norm_eps)
        self.k_norm = Norm(self._size, config.rms_norm_eps)

    def entries(self, x: Tensor, rotation: Rotation) -> Tensor:
        """x: [..., hidden] -> keys and values, [..., 2, kv_heads, head_dim]"""
        keys = _rotate(self.k_norm(self.k_proj(x).unflatten(-1, (-1, self._size))), rotation)
        values = self.v_proj(x).unflatten(-1, (-1, self._size))
        return torch.stack([keys.to(values.dtype), values], -3)

    def forward(self, x: Tensor, rotation: Rotation, context: Tensor, mask: Tensor) -> Tensor:
        """x: [texts, rows, hidden]; context: [texts, tokens, 2, kv_heads, head_dim]"""
        queries = _rotate(self.q_norm(self.q_proj(x).unflatten(-1, (-1, self._size))), rotation)
        keys, values = torch.cat([context, self.entries(x, rotation)], 1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(
            queries.transpose(1, 2), keys, values, mask, enable_gqa=True
        )
        output: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return output


class Layer(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.input_layernorm = Norm(width, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = Norm(width, config.rms_norm_eps)
        shapes = {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
        self.mlp = nn.ModuleDict(
            {f"{k}_proj": nn.Linear(*v, bias=False) for k, v in shapes.items()}
        )

    def forward(self, x: Tensor, rotation: Rotation, context: Tensor, mask: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, context, mask)
        y, mlp = self.post_attention_layernorm(x), self.mlp
        output: Tensor = x + mlp["down_proj"](F.silu(mlp["gate_proj"](y)) * mlp["up_proj"](y))
        return output


class Head(nn.Module):
    """It drafts only the tokens in `vocabulary`, and numbers them by their place there.

    One more number stands for all other tokens.
    """

    vocabulary: Tensor
    numbers: Tensor

    def __init__(self, config: HeadConfig, vocabulary: Tensor) -> None:
        super().__init__()
        self.config = config
        width, rank, count = config.hidden_size, config.markov_rank, len(vocabulary)
        numbers = torch.full((config.vocab_size,), count, device=vocabulary.device)
        numbers[vocabulary] = torch.arange(count, device=vocabulary.device)
        self.register_buffer("vocabulary", vocabulary, persistent=False)
        self.register_buffer("numbers", numbers, persistent=False)
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, width))
        self.fc = nn.Linear(len(config.target_layer_ids) * width, width, bias=False)
        self.hidden_norm = Norm(width, config.rms_norm_eps)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = Norm(width, config.rms_norm_eps)
        self.lm_head = nn.Linear(width, count, bias=False).requires_grad_(False)
        self.markov_head, self.confidence_head = nn.ModuleDict(), nn.ModuleDict()
        if rank:
            self.markov_head["markov_w1"] = nn.Embedding(count + 1, rank)
            self.markov_head["markov_w2"] = nn.Linear(rank, count, bias=False)
        if config.enable_confidence_head:
            inputs = width + rank * config.confidence_head_with_markov
            self.confidence_head["proj"] = nn.Linear(inputs, 1)

    def attentions(self) -> list[Attention]:
        return [module for module in self.modules() if isinstance(module, Attention)]

    def context(self, features: Tensor, positions: Tensor) -> Tensor:
        """features: [tokens, layers * hidden] -> [tokens, own layers, 2, kv_heads, head_dim]"""
        x, rotation = self.hidden_norm(self.fc(features)), self._rotation(positions)
        return torch.stack([attention.entries(x, rotation) for attention in self.attentions()], 1)

    def blocks(self, anchors: Tensor, positions: Tensor, context: Tensor, seen: Tensor) -> Tensor:
        """One pass for all blocks. A block sees all of itself, and its first `seen` of `context`.

        anchors, their positions, seen: [texts, blocks]; context: [texts, tokens, ...].
        Returns [texts, blocks, block_size, hidden]; row k is for the kth token after the anchor.
        """
        size, count, device = self.config.block_size, anchors.shape[1], anchors.device
        tokens = F.pad(anchors[..., None], (0, size - 1), value=self.config.mask_token_id)
        rows = torch.arange(count * size, device=device)
        block = rows // size
        rotation = self._rotation(positions[:, block] + rows % size)
        before = torch.arange(context.shape[1], device=device) < seen[:, block, None]
        within = (block[:, None] == block).expand(len(anchors), -1, -1)
        mask = torch.cat([before, within], 2)[:, None]
        x = self.embed_tokens(tokens.flatten(1)).to(self.norm.weight.dtype)
        for index, layer in enumerate(self.layers):
            x = layer(x, rotation, context[:, :, index], mask)
        hidden: Tensor = self.norm(x).unflatten(1, (count, size))
        return hidden

    def follow(self, hidden: Tensor, logits: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """The sequential part: the logits given the `previous` token, and the confidence logit.

        hidden: [..., hidden]; logits: `lm_head` of it; previous: [...], numbers.
        """
        if self.markov_head:
            state = self.markov_head["markov_w1"](previous).to(hidden.dtype)
            logits = logits + self.markov_head["markov_w2"](state)
            if self.config.confidence_head_with_markov:
                hidden = torch.cat([hidden, state], -1)
        if not self.confidence_head:
            return logits, logits.new_zeros(logits.shape[:-1])
        return logits, self.confidence_head["proj"](hidden)[..., 0]

    def frequencies(self, device: torch.device) -> Tensor:
        size, theta = self.config.head_dim, float(self.config.rope_parameters["rope_theta"])
        return theta ** (torch.arange(0, size, 2, device=device) / -size)

    def _rotation(self, positions: Tensor) -> Rotation:
        angles = positions[..., None, None] * self.frequencies(positions.device)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
