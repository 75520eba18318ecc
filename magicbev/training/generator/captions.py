"""The built-in model's small vocabulary, and captions worded in the many ways that people write prompts."""

import numpy as np
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

MAX_TOKENS = 32

# Each word of the simulator's captions, with others that mean the same.
_SYNONYMS = {
    "day": ("daytime", "daylight", "noon", "afternoon", "morning"),
    "dusk": ("sunset", "evening", "dawn", "sunrise", "twilight"),
    "night": ("nighttime", "dark", "midnight"),
    "rain": ("rainy", "raining", "wet", "storm", "drizzle"),
    "fog": ("foggy", "mist", "misty", "haze", "hazy"),
    "downtown": ("city", "urban", "buildings"),
    "suburb": ("suburbs", "suburban", "residential", "houses"),
    "park": ("trees", "countryside", "rural", "nature"),
}
_PAD, _START, _END, _UNKNOWN = _SPECIAL = ("<pad>", "<start>", "<end>", "<unknown>")


def new_tokenizer() -> PreTrainedTokenizerFast:
    """One token a word. Every word outside the vocabulary is the same token, which training teaches it to ignore."""
    words = [*_SPECIAL, *(word for first, others in _SYNONYMS.items() for word in (first, *others))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, _UNKNOWN))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[^\p{L}\p{N}]+"), "removed")
    ends = [(token, words.index(token)) for token in (_START, _END)]
    tokenizer.post_processor = processors.TemplateProcessing(f"{_START} $A {_END}", special_tokens=ends)
    special = {"pad_token": _PAD, "bos_token": _START, "eos_token": _END, "unk_token": _UNKNOWN}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=MAX_TOKENS, **special)


def reworded(caption: str, rng: np.random.Generator) -> str:
    """The caption shuffled, with synonyms and unknown words. Day and the district may go unsaid."""
    *conditions, district = caption.lower().split(", ")
    words = [word for word in conditions if word != "day" or rng.random() < 0.5]
    words += [district] * (rng.random() < 0.75)
    words = [rng.choice(_SYNONYMS.get(word, [word])) if rng.random() < 0.4 else word for word in words]
    words += ["street"] * int(rng.choice([0, rng.integers(1, 6), rng.integers(6, MAX_TOKENS - 4)], p=[0.45, 0.35, 0.2]))
    return ", ".join(rng.permutation(np.array(words, dtype=str)))
