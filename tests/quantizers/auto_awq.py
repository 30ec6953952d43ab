"""AutoAWQ, with the last release of transformers that it was tested with."""

from functools import partial

from tests.quantizers.writing import Case, calibration, stated, taken, tokenizer_of


def quantize(source, folder, **config):
    from awq import AutoAWQForCausalLM

    model, tokenizer = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu"), tokenizer_of(source)
    model.quantize(tokenizer, config, calibration()[:1, :32].tolist(), max_calib_seq_len=32, apply_clip=False)
    model.save_quantized(str(folder))
    tokenizer.save_pretrained(folder)


def dequantize(folder, tensors):
    from awq.utils.packing_utils import dequantize_gemm

    for start, parts in taken(tensors, "qweight"):
        group = len(parts["qweight"]) // len(parts["scales"])
        arguments = parts["qweight"], parts["qzeros"], parts["scales"].float(), stated(folder)["bits"], group
        tensors[f"{start}weight"] = dequantize_gemm(*arguments).T


CASES = {
    "awq": Case("qwen2", partial(quantize, q_group_size=128, modules_to_not_convert=["o_proj"]), dequantize),
    "awq fused": Case("phi3", partial(quantize, q_group_size=64), dequantize),
    "awq experts": Case("mixtral", partial(quantize, q_group_size=32), dequantize),
}
