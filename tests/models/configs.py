"""Small configs of every `model_type`, in transformers' keys. No two sizes are alike."""

GPT2 = {"model_type": "gpt2", "vocab_size": 101, "n_embd": 24, "n_layer": 3, "n_head": 4}
LLAMA = {
    "model_type": "llama",
    "vocab_size": 101,
    "hidden_size": 24,
    "intermediate_size": 56,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
DEEPSEEK = LLAMA | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "moe_intermediate_size": 20,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 18,
    "kv_lora_rank": 14,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 6,
    "v_head_dim": 12,
    "num_nextn_predict_layers": 0,
}

SMALL = {
    "gpt2": GPT2,
    "gpt2-untied": GPT2 | {"n_inner": 40, "tie_word_embeddings": False, "n_positions": 50},
    "llama": LLAMA,
    "llama-biases": LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 10},
    "llama-tied": LLAMA | {"tie_word_embeddings": True, "num_key_value_heads": None},
    "mistral": LLAMA | {"model_type": "mistral", "head_dim": 10},
    "qwen2": LLAMA | {"model_type": "qwen2"},
    "qwen3": LLAMA | {"model_type": "qwen3", "attention_bias": True, "head_dim": 10},
    "mixtral": LLAMA | {"model_type": "mixtral", "num_local_experts": 5},
    "qwen3_moe": LLAMA
    | {"model_type": "qwen3_moe", "moe_intermediate_size": 20, "mlp_only_layers": [0]}
    | {"num_experts": 7, "num_experts_per_tok": 3},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v3-whole-query": DEEPSEEK | {"q_lora_rank": None, "attention_bias": True},
}
