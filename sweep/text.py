"""TensorFlow Text's and KerasHub's tokenizers, on text of many scripts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import keras_hub
import numpy as np
import tensorflow as tf
import tensorflow_text as text

from sweep import vocabularies
from sweep.cache import Outcome, Verdict
from sweep.recording import Cases, Program
from sweep.vocabularies import MINILM, MULTILINGUAL_BERT, trained_pieces, wordpieces
from sweep.writing import texts

# The object that owns the tables, and a function of a vector of strings.
Recipe = tuple[Any, Callable[[Any], Any]]

_PIECES: dict[str, Callable[[], bytes]] = {
    "t5": vocabularies.t5_pieces,
    "multilingual": vocabularies.multilingual_pieces,
    "unigram": partial(trained_pieces, user_defined_symbols=["[MASK]"]),
    "bpe": partial(
        trained_pieces,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    ),
    "bytes": partial(trained_pieces, byte_fallback=True, character_coverage=0.98),
    "suffixed": partial(trained_pieces, treat_whitespace_as_suffix=True),
    "folded": partial(
        trained_pieces, normalization_rule_name="nfkc_cf", add_dummy_prefix=False, pad_id=3
    ),
}
_PATTERNS = {
    "spaces": (r"\s", ""),
    "classes": (r"\s+|\p{P}|[\x{4E00}-\x{9FFF}]", r"\p{P}|\p{Han}|  "),
    "negated": (r"[^\p{L}]+", r"\S+"),
    "words": (r"'s| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+", r" .*"),
    "anchors": (r"^\pL|\b\d|\s$", r"."),
}


def cases() -> Cases:
    recipes: dict[str, Callable[[], Recipe]] = {
        "case_fold": lambda: (tf.Module(), text.case_fold_utf8),
        "whitespace": lambda: _with_offsets(text.WhitespaceTokenizer()),
        "characters": lambda: _with_offsets(text.UnicodeCharTokenizer()),
        "scripts": lambda: _with_offsets(text.UnicodeScriptTokenizer()),
        "scripts_spaces": lambda: _with_offsets(text.UnicodeScriptTokenizer(keep_whitespace=True)),
        "whitespace_v1": _whitespace_v1,
        "ngrams": _ngrams,
        "regex_replace": _regex_replace,
        "bert_cased": partial(_bert, MULTILINGUAL_BERT),
        "bert_uncased": partial(_bert, MINILM, lower_case=True),
        "bert_unused": partial(_bert, MINILM, preserve_unused_token=True, keep_whitespace=True),
        "wordpiece": _wordpiece,
        "wordpiece_short": partial(_wordpiece, max_bytes_per_word=12, max_chars_per_token=3),
        "wordpiece_characters": partial(_wordpiece, split_unknown_characters=True),
        "wordpiece_no_unknown": partial(
            _wordpiece, unknown_token=None, split_unknown_characters=True
        ),
        "fast_wordpiece": partial(_fast_wordpiece, MULTILINGUAL_BERT),
        "fast_wordpiece_strings": partial(_fast_wordpiece, MINILM, token_out_type=tf.string),
        "fast_wordpiece_short": partial(_fast_wordpiece, MINILM, max_bytes_per_word=6),
        "fast_wordpiece_words": partial(_fast_wordpiece, MINILM, no_pretokenization=True),
        "fast_normalizer": partial(_fast_normalizer, False),
        "fast_normalizer_uncased": partial(_fast_normalizer, True),
        "fast_bert": _fast_bert,
        "round_robin": partial(_packed, text.RoundRobinTrimmer),
        "waterfall": partial(_packed, text.WaterfallTrimmer),
        "shrink_longest": partial(_packed, text.ShrinkLongestTrimmer),
        "sentencepiece_best": _best_pieces,
    }
    for form in ("NFC", "NFD", "NFKC", "NFKD"):
        recipes[f"normalize_{form}"] = partial(_normalize, form)
    for name, patterns in _PATTERNS.items():
        recipes[f"regex_{name}"] = partial(_regex_split, *patterns)
    for name, model in _PIECES.items():
        recipes[f"sentencepiece_{name}"] = partial(_sentencepiece, model)
        recipes[f"fast_sentencepiece_{name}"] = partial(_fast_sentencepiece, model)
    recipes |= _keras_hub()
    bases = keras_hub.tokenizers.Tokenizer.__subclasses__()
    missing = {base.__name__ for base in bases if base.__module__.split(".")[2] == "tokenizers"}
    return {name: partial(_program, recipe) for name, recipe in recipes.items()} | {
        name: Outcome(Verdict.NO_RECIPE) for name in sorted(missing - recipes.keys())
    }


def _program(recipe: Callable[[], Recipe], rng: np.random.Generator) -> Program:
    owner, function = recipe()
    if isinstance(owner, keras.Layer):
        owner.build(None)  # KerasHub's layers wait for their first call, and the export can't.
    return Program(keras, owner, function, [texts])


def _with_offsets(tokenizer: Any) -> Recipe:
    return tokenizer, tokenizer.tokenize_with_offsets


def _words(x: Any) -> Any:
    return tf.strings.split(x)


def _normalize(form: str) -> Recipe:
    def normalize(x: Any) -> Any:
        normalized, offsets_map = text.normalize_utf8_with_offsets_map(x, form)
        offsets = tf.ragged.range(-1, tf.cast(tf.strings.length(normalized), tf.int64) + 2)
        sources = text.find_source_offsets(offsets_map, offsets)
        words, maps = text.normalize_utf8_with_offsets_map(
            _words(x).to_tensor(shape=[None, 3]), form
        )
        middles = tf.cast(tf.strings.length(words), tf.int64) // 2
        in_words = text.find_source_offsets(maps, middles[..., None])
        return text.normalize_utf8(x, form.lower()), normalized, sources, in_words

    return tf.Module(), normalize


def _regex_split(delimiters: str, kept: str) -> Recipe:
    return tf.Module(), lambda x: text.regex_split_with_offsets(x, delimiters, kept)


def _regex_replace() -> Recipe:
    rules = [(r"\p{Mn}", ""), (r"\p{Cc}|\p{Cf}", " "), (r"[^a-z]+", "é_"), (r"(\pL)\pM", r"\1")]
    return tf.Module(), lambda x: [tf.strings.regex_replace(x, *rule) for rule in rules]


def _whitespace_v1() -> Recipe:
    """The op that older exports have. TensorFlow's crashes if it finds no token."""
    from tensorflow_text.python.ops.whitespace_tokenizer import gen_whitespace_tokenizer as ops

    def split(x: Any) -> Any:
        points = tf.strings.unicode_decode(x + "a", "UTF-8")
        return tuple(ops.whitespace_tokenize_with_offsets(points.values, points.row_splits))

    return tf.Module(), split


def _ngrams() -> Recipe:
    join = partial(text.ngrams, reduction_type=text.Reduction.STRING_JOIN, string_separator="|")

    def ngrams(x: Any) -> Any:
        words = _words(x)
        dense = words.to_tensor(shape=[None, 5])
        sums = text.ngrams(tf.strings.length(words), 2, reduction_type=text.Reduction.SUM)
        return join(words, 3), join(tf.strings.bytes_split(words), 2), join(dense, 2), sums

    return tf.Module(), ngrams


def table_of(vocabulary: list[str]) -> Any:
    numbers = tf.range(len(vocabulary), dtype=tf.int64)
    initializer = tf.lookup.KeyValueTensorInitializer(vocabulary, numbers)
    return tf.lookup.StaticVocabularyTable(initializer, 1)


def _bert(model: str, **options: Any) -> Recipe:
    tokenizer = text.BertTokenizer(table_of(wordpieces(model)), **options)

    def tokenize(x: Any) -> Any:
        ids, starts, ends = tokenizer.tokenize_with_offsets(x)
        return ids, starts, ends, tokenizer.detokenize(ids.merge_dims(1, 2))

    return tokenizer, tokenize


def _wordpiece(**options: Any) -> Recipe:
    tokenizer = text.WordpieceTokenizer(table_of(wordpieces()), token_out_type=tf.string, **options)
    return tokenizer, lambda x: tokenizer.tokenize_with_offsets(_words(x))


def _fast_wordpiece(model: str, **options: Any) -> Recipe:
    tokenizer = text.FastWordpieceTokenizer(
        wordpieces(model), support_detokenization=True, **options
    )

    def tokenize(x: Any) -> Any:
        tokens, *offsets = tokenizer.tokenize_with_offsets(
            _words(x) if "no_pretokenization" in options else x
        )
        if tokens.dtype == tf.string:
            return tokens, offsets
        ids = tf.cast(tokens, tf.int32)
        return tokens, offsets, tokenizer.detokenize(ids), tokenizer.detokenize(ids[..., 1:])

    return tokenizer, tokenize


def _fast_normalizer(is_uncased: bool) -> Recipe:
    normalizer = text.FastBertNormalizer(is_uncased)
    return normalizer, lambda x: (normalizer.normalize(x), normalizer.normalize_with_offsets(x))


def _fast_bert() -> Recipe:
    return _with_offsets(text.FastBertTokenizer(wordpieces(), lower_case_nfd_strip_accents=True))


def _packed(trimmer_class: type) -> Recipe:
    """What TF Hub's bert_pack_inputs does, with three segments."""
    trimmer = trimmer_class(29)

    def pack(x: Any) -> Any:
        words = [_words(tf.roll(x, shift, 0)) for shift in range(3)]
        segments = [tf.strings.length(each) for each in words]
        ids, kinds = text.combine_segments(trimmer.trim(segments), 101, 102)
        masks = trimmer.generate_mask(segments)
        return text.pad_model_inputs(ids, 40), kinds, masks, trimmer.trim(words)

    return tf.Module(), pack


def _sentencepiece(model: Callable[[], bytes]) -> Recipe:
    owner, serialized = tf.Module(), model()
    owner.ids = text.SentencepieceTokenizer(serialized)
    options = {"add_eos": True, "add_bos": model is not vocabularies.t5_pieces, "reverse": True}
    owner.pieces = text.SentencepieceTokenizer(serialized, tf.string, **options)

    def tokenize(x: Any) -> Any:
        ids, pieces = owner.ids.tokenize(x), owner.pieces.tokenize(x)
        return (
            (ids, owner.ids.tokenize_with_offsets(x), owner.ids.detokenize(ids)),
            (pieces, owner.pieces.tokenize_with_offsets(x), owner.pieces.detokenize(pieces)),
            (owner.ids.id_to_string(ids), owner.ids.string_to_id(_words(x))),
            owner.ids.vocab_size(),
        )

    return owner, tokenize


def _best_pieces() -> Recipe:
    tokenizer = text.SentencepieceTokenizer(
        vocabularies.t5_pieces(), nbest_size=2, return_nbest=True
    )

    def tokenize(x: Any) -> Any:
        short = tf.strings.substr(x, 0, 6, "UTF8_CHAR") + " internationalization"
        return tokenizer.tokenize(short), tokenizer.tokenize_with_offsets(short)

    return tokenizer, tokenize


def _fast_sentencepiece(model: Callable[[], bytes]) -> Recipe:
    owner, serialized = tf.Module(), model()
    owner.plain = text.FastSentencepieceTokenizer(serialized)
    owner.marked = text.FastSentencepieceTokenizer(serialized, True, True, True)

    def tokenize(x: Any) -> Any:
        ids = owner.plain.tokenize(x)
        return ids, owner.marked.tokenize(x), owner.plain.detokenize(ids)

    return owner, tokenize


def _keras_hub() -> dict[str, Callable[[], Recipe]]:
    tokenizers, models = keras_hub.tokenizers, keras_hub.models
    uncased = {"lowercase": True, "strip_accents": True, "special_tokens_in_strings": True}
    return {
        "WordPieceTokenizer": lambda: _round_trip(
            tokenizers.WordPieceTokenizer(wordpieces(), special_tokens=["[MASK]"], **uncased)
        ),
        "BytePairTokenizer": lambda: _round_trip(
            tokenizers.BytePairTokenizer(**vocabularies.byte_pairs())
        ),
        "SentencePieceTokenizer": lambda: _round_trip(
            tokenizers.SentencePieceTokenizer(vocabularies.t5_pieces(), add_eos=True)
        ),
        "ByteTokenizer": lambda: _round_trip(tokenizers.ByteTokenizer(normalization_form="NFKC")),
        "UnicodeCodepointTokenizer": lambda: _round_trip(tokenizers.UnicodeCodepointTokenizer()),
        "BertTextClassifierPreprocessor": lambda: _of_pairs(
            models.BertTextClassifierPreprocessor(
                models.BertTokenizer(wordpieces(MULTILINGUAL_BERT)), sequence_length=128
            )
        ),
        "XLMRobertaTextClassifierPreprocessor": lambda: _of_pairs(
            models.XLMRobertaTextClassifierPreprocessor(
                models.XLMRobertaTokenizer(vocabularies.multilingual_pieces()),
                sequence_length=128,
                truncate="waterfall",
            )
        ),
        "GPT2CausalLMPreprocessor": _gpt2,
    }


def _round_trip(tokenizer: Any) -> Recipe:
    def tokenize(x: Any) -> Any:
        ids = tokenizer(x)
        return ids, tokenizer.detokenize(ids)

    return tokenizer, tokenize


def _of_pairs(preprocessor: Any) -> Recipe:
    return preprocessor, lambda x: preprocessor((x, x[::-1]))


def _gpt2() -> Recipe:
    tokenizer = keras_hub.models.GPT2Tokenizer(**vocabularies.byte_pairs())
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=128)

    def prepare(x: Any) -> Any:
        return preprocessor(x), preprocessor.generate_preprocess(x)

    return preprocessor, prepare
