"""A checkpoint's settings for generating text, which training does not use and an export hands on."""

import logging
from typing import Any

from hotspa_jax.errors import InputError
from hotspa_jax.hub import base_model, find_file
from hotspa_jax.storage import read_json

log = logging.getLogger("hotspa_jax")
# The fields of Transformers' GenerationConfig that an old config.json may hold.
GENERATION_FIELDS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "use_cache", "cache_implementation"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings", "early_stopping"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("num_beams", "num_beam_groups", "num_return_sequences", "diversity_penalty", "penalty_alpha", "guidance_scale"),
    *("repetition_penalty", "no_repeat_ngram_size", "length_penalty", "exponential_decay_length_penalty"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size", "renormalize_logits", "remove_invalid_values"),
    *("bad_words_ids", "force_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "token_healing", "output_scores", "return_dict_in_generate"),
}


def generation_settings(source: str) -> dict[str, Any]:
    """Read them as Transformers does: from generation_config.json, and only without one from config.json."""
    if path := find_file(source, "generation_config.json"):
        try:
            settings = read_json(path)
        except InputError as error:
            log.warning("%s; taking the generation settings from config.json", error)
        else:
            settings.pop("_from_model_config", None)  # or Transformers may prefer config.json to an export's file
            return settings
    if (base := base_model(source)) != source:
        return generation_settings(base)
    path = find_file(source, "config.json")
    fields = read_json(path) if path else {}
    return {key: value for key, value in fields.items() if key in GENERATION_FIELDS and value is not None}
