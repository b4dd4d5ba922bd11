"""Writes the tiny models that embed and rerank, and what sentence-transformers makes of some texts
with them and with the two MiniLM models."""

import json
import shutil
import string
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tokenizers import processors

REFERENCES = Path(__file__).parent
MODELS = REFERENCES.parent / "models"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
REVISIONS = {
    MINILM: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    MS_MARCO: "233902d25c440f23af6f7d6e94d2946bac0bee0a",
}
SENTENCE = "The line on the hull shows how deep a ship may lie in salt water, and in fresh. "
# The last text is longer than any of the models allows, so it is truncated.
TEXTS = [
    "A",
    "How deep may a ship lie?",
    "  Café, 船 and 1876!\n",
    SENTENCE,
    "Owners once sent overloaded ships to sea, because the cargo was insured. " * 2,
    SENTENCE * 40,
]
# With the second query, both halves of a pair may have to be truncated.
QUERIES = ["Why has a hull a line?", "What does the line on a hull show? " * 45]
LETTERS = string.ascii_lowercase + string.digits + ".,?!"
ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 302,
}


def word_pieces() -> Any:
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*special, *LETTERS, *(f"##{letter}" for letter in LETTERS), "the", "ship"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return transformers.BertTokenizer(vocab=vocabulary, model_max_length=300)


def unigrams() -> Any:
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *LETTERS, "▁the", "▁ship", "<mask>"]
    scored = [(piece, -1.0) for piece in pieces]
    return transformers.XLMRobertaTokenizer(vocab=scored, model_max_length=300)


def bytes_and_an_end() -> Any:
    """As in Qwen3-Embedding, each text gets a last token, which stands for all of it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS / "tiny", model_max_length=700)
    end = tokenizer.eos_token
    tokenizer.pad_token = end
    tokenizer.chat_template = None
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {end}", special_tokens=[(end, tokenizer.eos_token_id)]
    )
    return tokenizer


def save_random(model: Any, tokenizer: Any, folder: Path) -> None:
    """Norms and biases are random too, or a wrong formula would not show."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(mean=1.0 if "norm.weight" in name.lower() else 0.0, std=0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_embedder(name: str, model: Any, tokenizer: Any, mode: str, **settings: Any) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        save_random(model, tokenizer, Path(scratch))
        modules = [Transformer(scratch), Pooling(model.config.hidden_size, mode)]
        if settings.pop("normalizes"):
            modules.append(Normalize())
        embedder = SentenceTransformer(modules=modules, **settings)
        embedder.save(str(MODELS / name), create_model_card=False)


def write_models() -> None:
    for name in ("bert", "bert_reranker", "xlm_roberta", "xlm_roberta_reranker", "qwen3_embedder"):
        shutil.rmtree(MODELS / name, ignore_errors=True)
    torch.manual_seed(0)

    bert = transformers.BertConfig(vocab_size=len(word_pieces()), num_labels=1, **ENCODER)
    write_embedder("bert", transformers.BertModel(bert), word_pieces(), "mean", normalizes=True)
    reranker = transformers.BertForSequenceClassification(bert)
    save_random(reranker, word_pieces(), MODELS / "bert_reranker")

    roberta = transformers.XLMRobertaConfig(
        vocab_size=len(unigrams()), num_labels=1, type_vocab_size=1, **ENCODER
    )
    encoder = transformers.XLMRobertaModel(roberta)
    write_embedder("xlm_roberta", encoder, unigrams(), "cls", normalizes=False)
    with tempfile.TemporaryDirectory() as scratch:
        classifier = transformers.XLMRobertaForSequenceClassification(roberta)
        save_random(classifier, unigrams(), Path(scratch))
        cross_encoder = CrossEncoder(scratch, activation_fn=torch.nn.Identity())
        cross_encoder.save(str(MODELS / "xlm_roberta_reranker"), create_model_card=False)

    sizes = {**ENCODER, "max_position_embeddings": 4096, "num_key_value_heads": 1, "head_dim": 16}
    decoder = transformers.Qwen3Model(transformers.Qwen3Config(vocab_size=259, **sizes))
    prompts = {"query": "Find a passage that answers this: ", "document": ""}
    write_embedder(
        "qwen3_embedder", decoder, bytes_and_an_end(), "lasttoken", normalizes=True, prompts=prompts
    )


def rounded(numbers: Any) -> Any:
    return numbers.astype("float64").round(6).tolist()


def embedded(source: str, revision: str | None = None) -> dict[str, Any]:
    model = SentenceTransformer(source, revision=revision)
    return {
        "revision": revision,
        "token_ids": [model.preprocess([text])["input_ids"][0].tolist() for text in TEXTS],
        "embeddings": rounded(model.encode(TEXTS)),
        "as_query": rounded(model.encode_query(TEXTS[1])),
    }


def reranked(source: str, revision: str | None = None) -> dict[str, Any]:
    model = CrossEncoder(source, revision=revision)
    scores = [model.predict([(query, text) for text in TEXTS]) for query in QUERIES]
    return {"revision": revision, "scores": [rounded(own) for own in scores]}


def main() -> None:
    write_models()
    results: dict[str, Any] = {"texts": TEXTS, "queries": QUERIES}
    for name in ("bert", "xlm_roberta", "qwen3_embedder"):
        results[name] = embedded(str(MODELS / name))
    for name in ("bert_reranker", "xlm_roberta_reranker"):
        results[name] = reranked(str(MODELS / name))
    results[MINILM] = embedded(MINILM, REVISIONS[MINILM])
    results[MS_MARCO] = reranked(MS_MARCO, REVISIONS[MS_MARCO])
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results.items()]
    (REFERENCES / "pooling.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
