"""Real vocabularies from Hugging Face, and small SentencePiece models of other kinds."""

import io
import json
from pathlib import Path
from typing import Any

import sentencepiece
from huggingface_hub import hf_hub_download

from sweep.writing import SENTENCES

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_BERT = "google-bert/bert-base-multilingual-cased"


def wordpieces(model: str = MINILM) -> list[str]:
    return _read(model, "vocab.txt").decode().removesuffix("\n").split("\n")


def byte_pairs() -> dict[str, Any]:
    """GPT-2's vocabulary and merges."""
    vocabulary = json.loads(_read("openai-community/gpt2", "vocab.json"))
    _, *merges, _ = _read("openai-community/gpt2", "merges.txt").decode().split("\n")
    return {"vocabulary": vocabulary, "merges": merges}


def t5_pieces() -> bytes:
    return _read("google-t5/t5-small", "spiece.model")


def multilingual_pieces() -> bytes:
    return _read("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model")


def trained_pieces(**options: Any) -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES * 3),
        model_writer=model,
        vocab_size=700,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def _read(model: str, name: str) -> bytes:
    return Path(hf_hub_download(model, name)).read_bytes()
