"""Configs in the shapes of published models, and small ones of the same kind for a rehearsal."""

from typing import Any

import transformers

from kit.settings import TEST_MODELS

HEAD_DIM = 128


def llama(layers: int, hidden_size: int, intermediate_size: int, **others: Any) -> Any:
    settings = {
        "num_hidden_layers": layers,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": hidden_size // HEAD_DIM,
        "vocab_size": 32_000,
        "max_position_embeddings": 2048,
    }
    return transformers.AutoConfig.for_model("llama", **settings | others)


def llama_3_8b(is_rehearsal: bool) -> Any:
    """Its positions go further than Llama 3's 8,192, so that a stream of 16,000 tokens fits."""
    if is_rehearsal:
        return llama(2, 256, 512, num_key_value_heads=1, vocab_size=2048)
    return llama(
        32, 4096, 14_336, num_key_value_heads=8, vocab_size=128_256, max_position_embeddings=32_768
    )


def llama_1b(is_rehearsal: bool) -> Any:
    """Its KV cache is large for its weights, so a few seconds of requests fill any pool."""
    if is_rehearsal:
        return llama(8, 128, 128, num_attention_heads=16, head_dim=HEAD_DIM, vocab_size=131_072)
    return llama(16, 2048, 5632, vocab_size=128_256)


def llama_wide(is_rehearsal: bool) -> Any:
    """Most of its weights are feed-forward ones, which are the first to leave a card."""
    if is_rehearsal:
        return llama(8, 256, 16_384, vocab_size=2048)
    return llama(16, 2048, 8192, num_key_value_heads=4)


def llama_7b(is_rehearsal: bool) -> Any:
    return llama(8, 256, 768) if is_rehearsal else llama(32, 4096, 11_008)


def llava_13b(is_rehearsal: bool) -> Any:
    """LLaVA 1.5, whose tower is CLIP's ViT-L/14 at 336 pixels."""
    if is_rehearsal:
        text = llama(8, 256, 768)
        tower = {
            "num_hidden_layers": 3,
            "hidden_size": 128,
            "intermediate_size": 512,
            "num_attention_heads": 2,
        }
    else:
        text = llama(40, 5120, 13_824)
        tower = {
            "num_hidden_layers": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_attention_heads": 16,
        }
    return with_tower("llava", text, tower | {"image_size": 336, "patch_size": 14})


def with_tower(model_type: str, text_config: Any, tower: dict[str, int]) -> Any:
    """The test model of this type, with another language model and these changes to its tower."""
    config = transformers.AutoConfig.from_pretrained(TEST_MODELS / model_type)
    config.text_config = text_config
    config.vision_config.update(tower)
    return config


def kv_bytes_per_token(config: Any) -> int:
    """The keys and values of every layer, in 16 bits."""
    return int(2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2)


def weights_bytes(config: Any, layer_bits: int) -> int:
    """About what a Llama's weights take, with its embeddings and its head in 16 bits."""
    attention_width = (
        2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    )
    layer_weights = config.hidden_size * (attention_width + 3 * config.intermediate_size)
    table_weights = 2 * config.vocab_size * config.hidden_size
    return int(config.num_hidden_layers * layer_weights * layer_bits // 8 + 2 * table_weights)
