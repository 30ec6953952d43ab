# From measured costs: model on cpu/avx2, 1 of 2 cores
# Recommendation: disaggregate. 1 prefill + 1 decode, chunk 128: 48.5 good requests a second.
# The best colocated fleet has 46.3.
# No targets were given, so every reply is good, however late. See --ttft-ms and --tpot-ms.
version: 1
model_path: model
prefill_workers: 1
decode_workers: 1
device: cpu
dtype: bfloat16
threads: 1
page_size: 8
chunked_prefill_size: 128
