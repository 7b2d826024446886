"""Saves what small models from transformers compute: run_models.py DEVICE OUT [install]"""

import sys

import recurc
import torch

device, path, *installs = sys.argv[1:]
if installs:
    recurc.compat.install()

import transformers  # noqa: E402

COMMON = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
CONFIGS = {
    "mamba": transformers.MambaConfig(**COMMON, state_size=8),
    "mamba2": transformers.Mamba2Config(
        **COMMON, state_size=16, num_heads=4, head_dim=16, n_groups=1, chunk_size=16
    ),
    "qwen3_next": transformers.Qwen3NextConfig(
        **COMMON,
        layer_types=["linear_attention", "full_attention"],
        mlp_only_layers=[0, 1],
        intermediate_size=32,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
    ),
}


def launches():
    return {name: recurc.load(name).launches for name in recurc.operator.BUILTINS}


results = {}
for name, config in CONFIGS.items():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    tokens, counts = torch.randint(3, 50, (2, 37), device=device), [launches()]
    output = model.train()(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    counts.append(launches())
    generated = model.eval().generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        min_new_tokens=8,
        max_new_tokens=8,
        do_sample=False,
    )
    counts.append(launches())
    results[name] = {
        "logits": output.logits,
        "gradients": {name: x.grad for name, x in model.named_parameters()},
        "tokens": generated,
        "launches": [
            {x: after[x] - before[x] for x in after if after[x] > before[x]}
            for before, after in (counts[:2], counts[1:])
        ],
    }
torch.save(results, path)
