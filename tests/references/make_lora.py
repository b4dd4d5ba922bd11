"""Writes tiny random LoRA adapters with PEFT, and what PEFT generates with each."""

import json
import shutil
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

REFERENCES = Path(__file__).parent
MODELS = REFERENCES.parent / "models"
ADAPTERS = REFERENCES.parent / "adapters"
PROMPT = [(7 + 11 * at + at * at) % 90 for at in range(40)]
OUTPUT_TOKENS = 8
# A choice between two tokens that are closer than this could go either way in 16 bits.
LEAST_LEAD = 0.05

# Each adapter's base and its settings. The first pattern that matches a module counts.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "plain": ("tiny", {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}),
    "patterns": (
        "tiny",
        {
            "r": 2,
            "lora_alpha": 3,
            "target_modules": "all-linear",
            "rank_pattern": {"k_proj": 5, r"layers\.1\..*up_proj": 19},
            "alpha_pattern": {"^model.layers.0.mlp.down_proj": 9, "down_proj": 1, "proj": 100},
        },
    ),
    "rslora": (
        "tiny",
        {"r": 9, "lora_alpha": 4, "use_rslora": True, "target_modules": ["o_proj", "gate_proj"]},
    ),
    "gpt2": ("gpt2", {"r": 2, "target_modules": "all-linear", "fan_in_fan_out": True}),
    "phi3": ("phi3", {"r": 2, "target_modules": "all-linear"}),
    "granite": ("granite", {"r": 2, "target_modules": "all-linear"}),
    "qwen3_5": ("qwen3_5", {"r": 2, "target_modules": "all-linear"}),
}


def load(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODELS / name, dtype=torch.float32)


def generate(model: Any) -> tuple[dict[str, Any], float]:
    """The greedy output with its log-probabilities, and its least lead over another token."""
    ids = list(PROMPT)
    log_probabilities = []
    leads = []
    for _ in range(OUTPUT_TOKENS):
        best = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(2)
        ids.append(int(best.indices[0]))
        log_probabilities.append(round(float(best.values[0]), 5))
        leads.append(float(best.values[0] - best.values[1]))
    return {"output_ids": ids[len(PROMPT) :], "log_probabilities": log_probabilities}, min(leads)


def record(name: str, base: str, settings: dict[str, Any]) -> dict[str, Any]:
    without_adapter, _ = generate(load(base))
    folder = ADAPTERS / name
    for seed in range(100):
        torch.manual_seed(seed)
        model = peft.get_peft_model(load(base), peft.LoraConfig(**settings))
        for key, parameter in model.named_parameters():
            if "lora_B" in key:
                parameter.normal_(std=0.08)
        shutil.rmtree(folder, ignore_errors=True)
        model.save_pretrained(folder)
        (folder / "README.md").unlink()
        path = folder / "adapter_config.json"
        config = json.loads(path.read_text()) | {"base_model_name_or_path": base}
        config["target_modules"] = sorted(config["target_modules"])
        path.write_text(json.dumps(config, indent=2) + "\n")

        output, lead = generate(peft.PeftModel.from_pretrained(load(base), folder).eval())
        if lead > LEAST_LEAD and output["output_ids"] != without_adapter["output_ids"]:
            return {"adapter": name, "base": base, **output}
    raise AssertionError(f"no seed suits {name}")


def main() -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    cases = [{"adapter": None, "base": "tiny", **generate(load("tiny"))[0]}]
    cases += [record(name, base, settings) for name, (base, settings) in CASES.items()]
    lines = ",\n".join(json.dumps(case) for case in cases)
    text = f'{{"prompt_ids": {json.dumps(PROMPT)}, "cases": [\n{lines}\n]}}\n'
    (REFERENCES / "lora.json").write_text(text)


if __name__ == "__main__":
    main()
