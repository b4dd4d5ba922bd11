"""A model that says fixed texts, behind a chat template that chooses among them.

It is a GPT-2 whose layer is all zeros, and whose embedding of each position is a large multiple of
that of the token to come next. The template pads a prompt to the position of the script that fits.
"""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file
from servers import ROOT
from tokenizers import Tokenizer

FLAGS = ["--model-name=agent", "--device=cpu", "--dtype=f32", "--threads=1"]
THOUGHT = "Let me see now."
ANSWER = "It is sunny."
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
THINKING = f"<think>{THOUGHT}</think>"
SCRIPTS = {
    1200: THINKING + CALL,
    1400: THINKING + ANSWER,
    1500: THINKING + '{"ok":true}',
    1600: f"<think>{CALL}</think>No need.",
    1730: f"{THINKING}\n</think>\n{ANSWER}</think>",
}
TEMPLATE = """\
{% set chat %}{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for m in messages %}[{{ m.role }}]
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{% endfor %}{% endset %}{{ chat }}
{%- if add_generation_prompt %}
{%- set last = messages[-1] %}
{%- set start = 1730 if "twice" in last.content
    else 1600 if "draft" in last.content else 1500 if "JSON" in last.content
    else 1400 if not tools or (last.role == "tool" and "sunny" in last.content) else 1200 %}
{%- set skipped = THINKING if enable_thinking is false else 0 %}
{{- " " * ([start + skipped - chat | length, 0] | max) }}
{%- endif %}""".replace("THINKING", str(len(THINKING)))

WIDTH, VOCABULARY, POSITIONS, END = 320, 259, 1800, 2


def write(folder):
    shutil.copytree(ROOT / "tests/models/tiny", folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    config = json.loads((ROOT / "tests/models/gpt2/config.json").read_text())
    config |= {"n_embd": WIDTH, "n_head": 5, "n_inner": 64, "n_layer": 1, "n_positions": POSITIONS}
    (folder / "config.json").write_text(json.dumps(config))

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    next_tokens = np.full(POSITIONS, END)
    for start, script in SCRIPTS.items():
        next_tokens[start - 1 :][: len(script)] = tokenizer.encode(script).ids
    embeddings = 2 * np.eye(VOCABULARY, WIDTH)
    tensors = {"wte.weight": embeddings, "wpe.weight": 100 * embeddings[next_tokens]}
    for norm in ["h.0.ln_1", "h.0.ln_2", "ln_f"]:
        tensors |= {f"{norm}.weight": np.ones(WIDTH), f"{norm}.bias": np.zeros(WIDTH)}
    for name, shape in {
        "h.0.attn.c_attn": (WIDTH, 3 * WIDTH),
        "h.0.attn.c_proj": (WIDTH, WIDTH),
        "h.0.mlp.c_fc": (WIDTH, 64),
        "h.0.mlp.c_proj": (64, WIDTH),
    }.items():
        tensors |= {f"{name}.weight": np.zeros(shape), f"{name}.bias": np.zeros(shape[1])}
    stored = {f"transformer.{name}": own.astype(np.float32) for name, own in tensors.items()}
    save_file(stored, folder / "model.safetensors")
    return folder
