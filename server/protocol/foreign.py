"""vLLM's and SGLang's request fields, where a route does not declare them. docs/reference.md lists them from here.

One that could change a reply, or who sees it, is never ignored.
"""

from typing import Any, NamedTuple


class Refused(NamedTuple):
    names: str
    instead: str
    neutral: tuple[Any, ...] = ()  # values that ask for nothing, besides null, empty and off


WHY_IGNORED = {
    "The router places requests by their cached prefix": "routing_key session_id conversation_id kv_hints"
    " routed_dp_rank data_parallel_rank disagg_prefill_dp_rank",
    "Prompts and replies are never logged, and metrics have fixed labels": "no_logs log_metrics custom_labels"
    " external_trace_header received_time",
    "A chunk has all the tokens that are ready": "stream_interval",
    "The server chooses how to enforce a grammar": "guided_decoding_backend",
    "The tokenizer adds no spaces": "spaces_between_special_tokens",
    "It only qualifies a field that is refused": "length_penalty truncation_side"
    " return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64",
    "It counts only on a route that has this name for it, beside return_routed_experts": "routed_experts_start_len"
    " routed_experts_prompt_start",
    "It only qualifies images, audio or video": "mm_processor_kwargs media_io_kwargs mm_payload return_mm_kwargs"
    " images_config video_config use_audio_in_video max_dynamic_patch min_dynamic_patch",
}

REFUSALS = (
    Refused("use_beam_search", "there is no beam search; sample with n"),
    Refused("beam_width", "there is no beam search; sample with n", (1,)),
    Refused("bad_words allowed_token_ids", "use logit_bias, or a grammar"),
    Refused("logits_processors custom_logit_processor", "a client's code is never run; use logit_bias, or a grammar"),
    Refused("custom_params vllm_xargs", "there are no plugins"),
    Refused("stop_regex", "use stop"),
    Refused("repetition_detection", "use a penalty, and a limit on tokens"),
    Refused("guided_whitespace_pattern", "use a regex or a grammar to fix the spacing"),
    Refused("truncate_prompt_tokens", "shorten the prompt; /tokenize counts its tokens"),
    Refused("thinking_token_budget max_thinking_tokens", "use chat's reasoning_effort", (-1,)),
    Refused("thinking", "use reasoning_effort, or /v1/messages"),
    Refused("echo add_special_tokens", "only /v1/completions has it"),
    Refused("require_reasoning", "use chat, which parses reasoning"),
    Refused("chat_template", "start the server with --chat-template"),
    Refused("documents", "put them in chat_template_kwargs"),
    Refused("prompt_logprobs", "use echo and logprobs on /v1/completions"),
    Refused("logprob_token_ids", "use token_ids_logprob on /generate"),
    Refused(
        "return_tokens_as_token_ids return_input_ids_in_sglext return_output_ids_in_sglext", "use return_token_ids"
    ),
    Refused("return_prompt_text return_token_offsets", "use return_token_ids, and /detokenize"),
    Refused(
        "return_weight_versions return_cached_tokens_details return_spec_tokens_details",
        "read meta_info, from /generate or with chat's return_meta_info",
    ),
    Refused(
        "return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask",
        "read the rows of meta_info",
    ),
    Refused(
        "return_routed_experts",
        "put it beside the prompt on /generate, chat or completions, or in sampling_params on /inference/v1/generate",
    ),
    Refused("return_hidden_states return_indexer_topk return_entropy", "a reply has only tokens, logprobs and experts"),
    Refused("session_params", "send the whole prompt; its prefix is cached"),
    Refused("lora_id", "give the adapter's name as model or lora_path"),
    Refused("image_data video_data audio_data input_embeds prompt_embeds", "a prompt is text or token ids"),
    Refused("watermark watermarking", "replies have no watermark"),
    Refused(
        "kv_transfer_params ec_transfer_params bootstrap_host bootstrap_port bootstrap_room",
        "send the request once, to the router, which pairs the workers",
    ),
)

IGNORED = frozenset(name for names in WHY_IGNORED.values() for name in names.split())
REFUSED = {name: row for row in REFUSALS for name in row.names.split()}
