"""A small tokenizer of each family's own kind, with what goes in its tokenizer_config.json."""

import re
import string

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from support.encoder_toys.texts import LONG_QUERY, QUERY, TEXTS

# Words with a capital are left out, to be spelt in pieces.
_WORDS = sorted(set(re.findall(r"\b[a-z]{2,}\b", " ".join([*TEXTS, QUERY, LONG_QUERY]))))
_CHARACTERS = string.ascii_letters + string.digits + string.punctuation + "éëÉ"

_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_TEMPLATE = (
    r"{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n' }}{% endfor %}"
    r"{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}


def _numbered(pieces):
    return {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}


def _bpe(alphabet, words, **options):
    """Merges that grow each word from its first letter."""
    merges = list(dict.fromkeys((word[:n], word[n]) for word in words for n in range(1, len(word))))
    return models.BPE(_numbered([*alphabet, *map("".join, merges)]), merges, **options)


def _byte_level(*more):
    words = [*(f"Ġ{word}" for word in _WORDS), *more]
    tokenizer = Tokenizer(_bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), words))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _template(tokenizer, single, pair, *special):
    tokens = [(token, tokenizer.token_to_id(token)) for token in special]
    return processors.TemplateProcessing(single=single, pair=pair, special_tokens=tokens)


def _word_pieces(special, *, cased=False):
    letters = [letter for letter in _CHARACTERS if cased or (letter.isascii() and not letter.isupper())]
    endings = [f"##{letter}" for letter in letters if letter.isalnum()]
    pieces = _numbered([*special, *letters, *endings, *_WORDS])
    tokenizer = Tokenizer(models.WordPiece(pieces, unk_token="[UNK]"))
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=not cased)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def bert(*, cased=False):
    tokenizer = _word_pieces(list(_BERT_TOKENS.values()), cased=cased)
    tokenizer.post_processor = _template(
        tokenizer, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", "[CLS]", "[SEP]"
    )
    return tokenizer, {"tokenizer_class": "BertTokenizer", "do_lower_case": not cased, **_BERT_TOKENS}


def mpnet():
    tokenizer = _word_pieces(["<s>", "<pad>", "</s>", "[UNK]", "<mask>"])
    tokenizer.post_processor = _template(tokenizer, "<s> $A </s>", "<s> $A </s> </s> $B </s>", "<s>", "</s>")
    return tokenizer, {"tokenizer_class": "MPNetTokenizer", "do_lower_case": True}


def xlm_roberta():
    """The real one also has SentencePiece's compiled character map, which is larger than a whole toy."""
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [
        *((token, 0.0) for token in special),
        *((letter, -9.0) for letter in "▁" + _CHARACTERS),
        *((f"▁{word}", -6.0) for word in _WORDS),
        ("<mask>", 0.0),
    ]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    tokenizer.add_special_tokens([*special, "<mask>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    tokenizer.post_processor = _template(tokenizer, "<s> $A </s>", "<s> $A </s> </s> $B </s>", "<s>", "</s>")
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer, {
        "tokenizer_class": "XLMRobertaTokenizer",
        "bos_token": "<s>",
        "cls_token": "<s>",
        "eos_token": "</s>",
        "sep_token": "</s>",
        **{f"{role}_token": f"<{role}>" for role in ("pad", "unk", "mask")},
    }


def modernbert():
    tokenizer = _byte_level()
    tokenizer.add_special_tokens(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = _template(
        tokenizer, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", "[CLS]", "[SEP]"
    )
    return tokenizer, {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        **_BERT_TOKENS,
    }


def qwen3(*, closed):
    """`closed` ends each text with <|endoftext|>, the token that the embedder pools."""
    # "?\n" is one token, so a prompt that is tokenised in parts differs from the whole.
    tokenizer = _byte_level("?Ċ", "ĊĊ", "yes", "no")
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_QWEN_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    plain = processors.ByteLevel(trim_offsets=False)
    closing = _template(tokenizer, "$A <|endoftext|>", "$A $B <|endoftext|>", "<|endoftext|>")
    tokenizer.post_processor = processors.Sequence([plain, closing]) if closed else plain
    return tokenizer, {
        "tokenizer_class": "Qwen2Tokenizer",
        "add_bos_token": False,
        "add_prefix_space": False,
        "bos_token": None,
        "unk_token": None,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "chat_template": _QWEN_TEMPLATE,
    }


def gemma():
    special = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk", "mask")}
    alphabet = [*special.values(), *(f"<0x{byte:02X}>" for byte in range(256)), *"\n▁", *_CHARACTERS]
    words = [f"▁{word}" for word in _WORDS]
    tokenizer = Tokenizer(_bpe(alphabet, words, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(list(special.values()))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.post_processor = _template(
        tokenizer, "<bos> $A <eos>", "<bos> $A <eos> <bos>:1 $B:1 <eos>:1", "<bos>", "<eos>"
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer, {
        "tokenizer_class": "GemmaTokenizer",
        "add_bos_token": True,
        "add_eos_token": True,
        "padding_side": "right",
        **special,
    }
