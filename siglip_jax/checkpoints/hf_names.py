"""transformers' names for the weights."""

from siglip_jax.checkpoints.naming import Naming, nest

_MLP = {"mlp/up": "mlp.fc1.", "mlp/down": "mlp.fc2."}
_LAYER = {
    "attention_norm": "layer_norm1.",
    "attention/query": "self_attn.q_proj.",
    "attention/key": "self_attn.k_proj.",
    "attention/value": "self_attn.v_proj.",
    "attention/out": "self_attn.out_proj.",
    "mlp_norm": "layer_norm2.",
    **_MLP,
}
_POOL = {
    "probe": "probe",
    "attention/query": "attention.in_proj_",
    "attention/key": "attention.in_proj_",
    "attention/value": "attention.in_proj_",
    "attention/out": "attention.out_proj.",
    "mlp_norm": "layernorm.",
    **_MLP,
}
NAMING = Naming(
    {
        "log_scale": "logit_scale",
        "bias": "logit_bias",
        "image/patches": "vision_model.embeddings.patch_embedding.",
        "image/positions": "vision_model.embeddings.position_embedding.weight",
        **nest("image/layers", "vision_model.encoder.layers.{layer}.", _LAYER),
        "image/norm": "vision_model.post_layernorm.",
        **nest("image/pool", "vision_model.head.", _POOL),
        "text/tokens": "text_model.embeddings.token_embedding.weight",
        "text/positions": "text_model.embeddings.position_embedding.weight",
        **nest("text/layers", "text_model.encoder.layers.{layer}.", _LAYER),
        "text/norm": "text_model.final_layer_norm.",
        "text/head": "text_model.head.",
    },
    torch=True,
)
