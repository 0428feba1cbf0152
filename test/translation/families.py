"""Real tokenizers of several kinds. Mistral's come with the package `mistral_common`."""

import base64
import functools
import json
from pathlib import Path

import mistral_common
import sentencepiece
import tokenizers
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_mistral_common import MistralCommonBackend
from transformers.tokenization_utils_base import generate_merges

from sglang_spec.translation.describe import describe_tokenizer
from sglang_spec.translation.vocabulary import Vocabulary, spellings_in

MISTRAL = Path(mistral_common.__file__).with_name("data")
ON_THE_HUB = {
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-4.0-350m",
    "gpt2": "openai-community/gpt2",
}
NAMES = [*ON_THE_HUB, "tekken", "sentencepiece"]
# In the style of Gemma's: there is no system turn.
_TEMPLATE = (
    "<s>{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    "<turn>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}<turn>assistant\n<think>"
)
TEXTS = [
    "The sky is blue.\n\n1. Rayleigh scattering (1871) explains it; it's 12,345.678 times more.\n",
    "def area(radius):\n    if radius < 0:\n\t\traise ValueError('negative')\n\n    return PI\n",
    "Привет, мир! Η θάλασσα είναι γαλάζια. مرحبا بالعالم नमस्ते दुनिया",  # noqa: RUF001
    "天空为什么是蓝色的。これは日本語です。하늘은 파랗다",
    "Great 🎉🎉 👨‍👩‍👧 🇳🇱 naïve café ﬁ ① é",
    "a  b   c\r\n\r\n \n\t d      \n\n\n",
]


@functools.cache
def tokenizer(name):
    if name in ON_THE_HUB:
        return transformers.AutoTokenizer.from_pretrained(ON_THE_HUB[name])
    if name == "tekken":
        return MistralCommonBackend(MISTRAL / "tekken_240718.json")
    return _sentencepiece()


def _sentencepiece():
    """Mistral 7B's, as a tokenizer.json has it, behind a normaliser that loses information."""
    model = sentencepiece.SentencePieceProcessor(str(MISTRAL / "tokenizer.model.v1"))
    pieces = {model.id_to_piece(i): i for i in range(len(model))}
    merges = generate_merges(pieces, {piece: model.get_score(i) for piece, i in pieces.items()})
    made = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, merges, byte_fallback=True))
    made.normalizer = tokenizers.normalizers.NFKC()
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    decoders = tokenizers.decoders
    made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    made.add_special_tokens(["<s>", "</s>", "<turn>", "<think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, eos_token="</s>", chat_template=_TEMPLATE
    )


@functools.cache
def tekken_as_json():
    """The same vocabulary as `tekken`, in the byte-level spelling of a tokenizer.json."""
    file, letters = json.loads((MISTRAL / "tekken_240718.json").read_text()), bytes_to_unicode()
    config = file["config"]
    special = config["default_num_special_tokens"]
    raw = [base64.b64decode(entry["token_bytes"]) for entry in file["vocab"]]
    words = ["".join(map(letters.get, w)) for w in raw[: config["default_vocab_size"] - special]]
    names = [f"<SPECIAL_{i}>" for i in range(special)]
    made = tokenizers.Tokenizer(
        tokenizers.models.BPE({w: i for i, w in enumerate(names + words)}, [])
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(names)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made)


@functools.cache
def data(name):
    return describe_tokenizer(tokenizer(name))


@functools.cache
def vocabulary(name):
    return Vocabulary(spellings_in(data(name)), data(name).sample)
