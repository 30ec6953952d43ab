"""An older llm-compressor, since the later ones no longer write the act-order that many published checkpoints have."""

from tests.quantizers.llm_compressor import case, group

_GPTQ = {"modifier": "GPTQModifier", "actorder": "group"}
CASES = {
    "w4a16 act-order": case("qwen3", None, group(group_size=32), **_GPTQ),
    "w4a16 asymmetric act-order": case("mixtral", None, group(group_size=64, symmetric=False), **_GPTQ),
    "w4a16 with no order set": case("llama", None, group(group_size=32, actorder="group")),
}
