"""Write tiny GGUF files in ../models/gguf, and what transformers computes for them.

llama.cpp's converter writes one for each architecture. `mixed.gguf` has random blocks of every
type, and `types.gguf` has some more beside what the gguf package decodes them to.
gguf.json has the logits after a 300-token prompt for each model.

Run with `make references`, which puts llama.cpp on the path.
"""

import json
import shutil
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import convert_hf_to_gguf
import gguf
import numpy as np
import torch
from conversion import base, gemma, llama, phi
from full_size import FULL, SLIDING, Settings
from gguf import GGMLQuantizationType as Type
from make_architectures import ARCHITECTURES, SHARED, last_logits, random_model, rounded
from make_families import FAMILIES, load, merged, read_config, rope, write_checkpoint
from make_tiny import MODELS, PROMPT, SCALINGS, VOCABULARY, write_json
from transformers import AutoConfig, AutoModelForCausalLM

OUT = MODELS / "gguf"
TEXT_FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]


@dataclass
class Conversion:
    """A test model to convert."""

    source: str
    # Replaces the settings that GGUF cannot express with those that llama.cpp takes.
    amendment: Settings = field(default_factory=dict)
    flags: str = ""


NO_WINDOW = {"sliding_window": None}
CONVERSIONS = {
    "llama": Conversion("tiny", rope(**SCALINGS[-1])),
    "split": Conversion("ragged", flags="--outtype f16 --split-max-tensors 20"),
    "mixtral": Conversion("mixtral", NO_WINDOW),
    "mistral3": Conversion("ministral3"),
    "qwen2": Conversion(
        "qwen2", NO_WINDOW | {"use_sliding_window": False, "layer_types": [FULL] * 2}
    ),
    "qwen3": Conversion("qwen3", rope(**SCALINGS[3]), "--fuse-qkv"),
    "qwen3moe": Conversion("qwen3_moe_stacked", {"norm_topk_prob": True}),
    "qwen35": Conversion("qwen3_5"),
    "qwen35moe": Conversion("qwen3_5_moe", flags="--fuse-gate-up-exps"),
    "gemma2": Conversion("gemma2", {"query_pre_attn_scalar": 32} | rope(rope_theta=1e4)),
    "gemma3": Conversion("gemma3"),
    "gemma4": Conversion("gemma4"),
    "gemma4_moe": Conversion("gemma4_moe"),
    "gpt-oss": Conversion("gpt_oss_mxfp4", {"swiglu_limit": 7.0}),
    "granite": Conversion("granite"),
    "granitemoe": Conversion("granitemoe"),
    "phi3": Conversion("phi3_longrope"),
    "smollm3": Conversion("smollm3"),
    "gpt2": Conversion("gpt2", {"n_ctx": 512}),
}

# Where a block has its f16 scale and any f16 min, and the min that centres its weights.
LEVELS: dict[Any, tuple[int, int | None, float]] = {
    Type.Q8_0: (0, None, 0),
    Type.Q4_0: (0, None, 0),
    Type.Q4_1: (0, 2, -7.5),
    Type.Q5_0: (0, None, 0),
    Type.Q5_1: (0, 2, -15.5),
    Type.Q2_K: (80, 82, 1.5),
    Type.Q3_K: (108, None, 0),
    Type.Q4_K: (0, 2, 7.5),
    Type.Q5_K: (0, 2, 15.5),
    Type.Q6_K: (208, None, 0),
    Type.IQ4_NL: (0, None, 0),
    Type.IQ4_XS: (0, None, 0),
}

MIXED: Settings = {
    "hidden_size": 256,
    "intermediate_size": 64,
    "num_key_value_heads": 2,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
} | rope(rope_theta=1e4)
# Some neighbours have one type and are stacked, and others differ, as do the first experts' two.
MIXED_TYPES = [
    [Type.Q4_K, Type.Q4_K, Type.Q6_K, Type.Q2_K, Type.Q3_K, Type.IQ4_XS, Type.Q5_0],
    [Type.Q5_K, Type.Q4_1, Type.IQ4_NL, Type.Q5_1, Type.Q4_0, Type.Q4_0, Type.MXFP4],
]


def use_byte_tokenizer() -> None:
    """Have the converter take the test tokenizer, which it does not know, for GPT-2's."""
    base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    kinds = [llama.LlamaModel, phi.Phi3MiniModel]
    for kind in [*kinds, gemma.Gemma2Model, gemma.Gemma3Model, gemma.Gemma4Model]:
        kind.set_vocab = base.TextModel._set_vocab_gpt2


def write_source(name: str, folder: Path) -> None:
    """GGUF implies the size of GPT-2's MLP and the pattern of Gemma 3's windows."""
    if name == "gpt2":
        model = random_model(name, ARCHITECTURES[name] | {"n_inner": None}, 0)
        model.to(torch.bfloat16).save_pretrained(folder)
    elif name == "gemma3":
        settings = FAMILIES[name].settings | {
            "num_hidden_layers": 6,
            "layer_types": [SLIDING] * 5 + [FULL],
            "head_dim": 8,
            "query_pre_attn_scalar": 8,
            "intermediate_size": 32,
        }
        write_checkpoint(replace(FAMILIES[name], settings=settings), 0, folder, folder)
    else:
        shutil.copytree(MODELS / name, folder)


def convert(name: str, conversion: Conversion, folder: Path) -> dict[str, Any]:
    write_source(conversion.source, folder)
    config = read_config(folder)
    amendment = conversion.amendment
    config = merged(config, {"text_config": amendment} if "text_config" in config else amendment)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    for file in TEXT_FILES:
        shutil.copy(MODELS / "tiny" / file, folder)

    out = OUT / f"{name}.gguf"
    sys.argv = ["convert", str(folder), "--outfile", str(out), "--model-name", name]
    sys.argv += ["--outtype", "bf16", *conversion.flags.split()]
    convert_hf_to_gguf.main()
    first = out if out.exists() else min(OUT.glob(f"{name}-0*.gguf"))
    return {"model": f"gguf/{first.name}", "logits": rounded(last_logits(load(folder, {})))}


def random_blocks(rng: Any, kind: Any, shape: tuple[int, ...], deviation: float) -> Any:
    """Blocks in which every bit is random but for those of the scales and the mins."""
    columns, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(256, size=(int(np.prod(shape)) // columns, size), dtype=np.uint8)
    data = blocks.reshape(*shape[:-1], -1)
    if kind == Type.MXFP4:
        blocks[:, 0] = rng.integers(-1, 2, len(blocks)) + 125 + round(np.log2(deviation))
        return data

    scale_at, min_at, centre = LEVELS[kind]

    def set_levels(scale: float) -> None:
        for at, usual in [(scale_at, scale), (min_at, scale * centre)]:
            if at is not None:
                levels = usual * rng.uniform(0.8, 1.2, (len(blocks), 1))
                blocks[:, at : at + 2] = levels.astype(np.float16).view(np.uint8)

    set_levels(1.0)
    set_levels(deviation / gguf.dequantize(data, kind).std())
    return data


def finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_types(rng: Any) -> None:
    writer = gguf.GGUFWriter(OUT / "types.gguf", "none")
    for kind in [*LEVELS, Type.MXFP4]:
        # The smaller scales are subnormal.
        data = np.concatenate([random_blocks(rng, kind, (1, 512), size) for size in (1e-4, 9.0)])
        if kind == Type.MXFP4:
            data[0, : 3 * 17 : 17] = [0, 1, 2]
        writer.add_tensor(kind.name, data, raw_dtype=kind)
        writer.add_tensor(f"{kind.name}.decoded", gguf.dequantize(data, kind))
    finish(writer)


def write_mixed(rng: Any) -> dict[str, Any]:
    """The blocks are drawn first, and transformers is given what the gguf package makes of them."""
    config = AutoConfig.for_model("mixtral", **SHARED | MIXED)
    factory: Any = AutoModelForCausalLM
    model = factory.from_config(config, attn_implementation="eager")
    writer = gguf.GGUFWriter(OUT / "mixed.gguf", "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)

    def add(name: str, weight: Any, kind: Any = None) -> None:
        if kind is None:
            data = weight.normal_(1.0 if weight.ndim == 1 else 0.0, 0.1).numpy().copy()
            writer.add_tensor(f"{name}.weight", data)
            return
        data = random_blocks(rng, kind, tuple(weight.shape), weight.shape[-1] ** -0.5)
        weight.copy_(torch.from_numpy(gguf.dequantize(data, kind)))
        if name.endswith(("attn_q", "attn_k")):
            heads = len(data) * config.num_attention_heads // config.hidden_size
            data = llama.LlamaModel.permute(torch.from_numpy(data), heads, heads).numpy()
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)

    add("token_embd", model.model.embed_tokens.weight, Type.Q6_K)
    add("output_norm", model.model.norm.weight)
    add("output", model.lm_head.weight, Type.Q8_0)
    for index, (layer, kinds) in enumerate(zip(model.model.layers, MIXED_TYPES, strict=True)):
        attention, experts = layer.self_attn, layer.mlp.experts
        gates, ups = experts.gate_up_proj.chunk(2, dim=1)
        matrices = {
            "attn_q": attention.q_proj.weight,
            "attn_k": attention.k_proj.weight,
            "attn_v": attention.v_proj.weight,
            "attn_output": attention.o_proj.weight,
            "ffn_gate_exps": gates,
            "ffn_up_exps": ups,
            "ffn_down_exps": experts.down_proj,
        }
        for (name, weight), kind in zip(matrices.items(), kinds, strict=True):
            add(f"blk.{index}.{name}", weight, kind)
        add(f"blk.{index}.attn_norm", layer.input_layernorm.weight)
        add(f"blk.{index}.ffn_norm", layer.post_attention_layernorm.weight)
        add(f"blk.{index}.ffn_gate_inp", layer.mlp.gate.weight)
    finish(writer)
    assert model.lm_head.weight.shape[0] == VOCABULARY
    return {"model": "gguf/mixed.gguf", "logits": rounded(last_logits(model))}


def main() -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    write_types(rng)
    cases = [write_mixed(rng)]
    use_byte_tokenizer()
    for name, conversion in CONVERSIONS.items():
        with tempfile.TemporaryDirectory() as scratch:
            cases.append(convert(name, conversion, Path(scratch) / name))
    write_json("gguf.json", {"prompt_ids": PROMPT}, cases)


if __name__ == "__main__":
    main()
