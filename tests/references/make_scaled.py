"""Write tiny checkpoints in FP8 and compressed-tensors in ../models, each with its own tool.

scaled.json has, for each, the logits after a 300-token prompt. transformers computes them in f32
from the weights that the tool unpacks, with activations that are not quantised.

Run with `make references`.
"""

import copy
import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from full_size import Settings
from make_architectures import last_logits, rounded
from make_families import load, read_config, write_files
from make_quantized import Tensors
from make_tiny import MODELS, PROMPT, write_json
from safetensors.torch import load_file

# Takes a model, writes it to a folder, and returns the floats of the matrices that it has packed.
Tool = Callable[[Any, Path], Tensors]


def scheme(targets: list[str], **weights: Any) -> Settings:
    return {"targets": targets, "weights": weights}


def set_levels(module: Any) -> None:
    """Give each scale the range of its weights, as llm-compressor's simplest observer does."""
    from compressed_tensors.quantization.utils import calculate_qparams

    rows, columns = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
    blocks = module.weight.reshape(rows, module.out_features // rows, columns, -1)
    ranges = blocks.amin((1, 3)), blocks.amax((1, 3))
    scale, zero = calculate_qparams(*ranges, module.quantization_scheme.weights)
    module.weight_scale.copy_(scale.reshape_as(module.weight_scale))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.copy_(zero.reshape_as(module.weight_zero_point))


def compressed_tensors(groups: list[Settings], form: str, model: Any, folder: Path) -> Tensors:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    named = {f"group_{index}": group for index, group in enumerate(groups)}
    config = QuantizationConfig(config_groups=named, ignore=["lm_head"])
    apply_quantization_config(model, config)
    packed = {name: one for name, one in model.named_modules() if hasattr(one, "weight_scale")}
    for module in packed.values():
        set_levels(module)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=form or None)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    for module in packed.values():
        module.weight_scale.data = module.weight_scale.float()
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight for name, module in packed.items()}


def with_act_order(model: Any, folder: Path) -> Tensors:
    """Scatter each group's columns, as `actorder="group"` did until the library dropped it."""
    from compressed_tensors.compressors.pack_quantized.helpers import (
        pack_to_int32,
        unpack_from_int32,
    )

    floats = compressed_tensors([scheme(["Linear"], **INT4)], "pack-quantized", model, folder)
    config, tensors = read_config(folder), copy.deepcopy(load_file(folder / "model.safetensors"))
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    for name, weight in floats.items():
        order = torch.randperm(weight.shape[1])
        codes = unpack_from_int32(tensors[f"{name}_packed"], 4, weight.shape)
        tensors[f"{name}_packed"] = pack_to_int32(codes[:, order], 4)
        tensors[f"{name}_g_idx"] = (order // INT4["group_size"]).int()
        floats[name] = weight[:, order]
    write_files(folder, config, tensors)
    return floats


def transformers_fp8(block: tuple[int, int] | None, model: Any, folder: Path) -> Tensors:
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    factory: Any = FineGrainedFP8Config
    quantizer = SimpleNamespace(quantization_config=factory(weight_block_size=block))
    quantize: Any = Fp8Quantize
    dequantize: Any = Fp8Dequantize
    model.save_pretrained(folder, save_original_format=False)
    config, tensors = read_config(folder), copy.deepcopy(load_file(folder / "model.safetensors"))
    floats = {}
    for name in [name for name in tensors if name.removesuffix(".weight").endswith("_proj")]:
        packed = quantize(quantizer).convert({name: tensors[name]})
        tensors |= packed
        floats[name] = dequantize(quantizer)._dequantize_one(*packed.values(), torch.float32)
    config["quantization_config"] = quantizer.quantization_config.to_dict()
    write_files(folder, config, tensors)
    return floats


def model_optimizer(model: Any, folder: Path) -> Tensors:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight

    mtq.quantize(model, mtq.FP8_DEFAULT_CFG, last_logits)
    export_hf_checkpoint(model, export_dir=folder)
    tensors = load_file(folder / "model.safetensors")
    return {
        name: from_quantized_weight(codes, tensors[f"{name}_scale"], "fp8", torch.float32)
        for name, codes in tensors.items()
        if codes.dtype == torch.float8_e4m3fn
    }


INT4: Settings = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
INT8: Settings = {"num_bits": 8, "type": "int", "strategy": "channel"}
FP8: Settings = {"num_bits": 8, "type": "float"}
ATTENTION, MLP = ["re:.*self_attn.*_proj"], ["re:.*mlp.*_proj"]

# Each checkpoint has the test model that it is made from, and its tool.
CHECKPOINTS: dict[str, tuple[str, Tool]] = {
    "compressed_words": (
        "tiny",
        partial(
            compressed_tensors,
            [scheme(ATTENTION, **INT8), scheme(MLP, **INT4, symmetric=False)],
            "pack-quantized",
        ),
    ),
    "compressed_act_order": ("tiny", with_act_order),
    "compressed_int8": (
        "tiny",
        partial(compressed_tensors, [scheme(["Linear"], **INT8)], "int-quantized"),
    ),
    "compressed_fp8": (
        "tiny",
        partial(
            compressed_tensors,
            [
                scheme(["re:.*[qk]_proj"], **FP8, strategy="channel"),
                scheme(["re:.*[vo]_proj"], **FP8, strategy="tensor"),
                scheme(MLP, **FP8, strategy="block", block_structure=[16, 32]),
            ],
            "float-quantized",
        ),
    ),
    "fp8_blocks": ("qwen3_moe_stacked", partial(transformers_fp8, (16, 32))),
    "fp8_tensors": ("tiny", partial(transformers_fp8, None)),
    "modelopt_fp8": ("tiny", model_optimizer),
}


def record(name: str, source: str, tool: Tool) -> dict[str, Any]:
    torch.manual_seed(0)
    folder = MODELS / name
    shutil.rmtree(folder, ignore_errors=True)
    floats = tool(load(MODELS / source, {}, torch.bfloat16), folder)
    for pattern in ["generation_config.json", "tokenizer*", "chat_template*"]:
        for file in folder.glob(pattern):
            file.unlink()
    assert "quant" in json.dumps(read_config(folder))

    model = load(MODELS / source, {})
    unpacked = last_logits(model)
    for key, weight in floats.items():
        model.get_parameter(key).copy_(weight)
    logits = last_logits(model)
    assert (logits - unpacked).abs().max() > 0.005, name
    return {"model": name, "logits": rounded(logits)}


def main() -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    cases = [record(name, *how) for name, how in CHECKPOINTS.items()]
    write_json("scaled.json", {"prompt_ids": PROMPT}, cases)


if __name__ == "__main__":
    main()
