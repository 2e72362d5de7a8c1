"""The prefixes under which one file holds a denoiser and the components beside it."""

USUAL_PREFIX = "model.diffusion_model."
# ComfyUI looks under these (`unet_prefix_from_state_dict` in comfy/model_detection.py, v0.29.0).
COMFYUI_PREFIXES = (USUAL_PREFIX, "model.model.", "net.", "model.")
# Trainers leave these, and ComfyUI does not look under them.
TRAINERS_PREFIXES = (
    *("diffusion_model.", "transformer.", "unet.", "module.", "_orig_mod."),
    *("module.model.", "_orig_mod.model.", "model._orig_mod.", "module._orig_mod."),
)
TEXT_ENCODERS_PREFIX = "text_encoders."
OTHER_COMPONENTS = (
    TEXT_ENCODERS_PREFIX,
    "cond_stage_model.",
    "conditioner.",
    "text_embedding_projection.",
    "vae.",
    "first_stage_model.",
    "audio_vae.",
    "vocoder.",
    "model_ema.",
)
