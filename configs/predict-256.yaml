# 256 H100s behind one router. docs/performance.md says what limits them.
#   baton predict --config configs/predict-256.yaml
version: 1
model_path: Qwen/Qwen3-8B
gpu: h100
network_gbit_s: 100

prefill_workers: 0
decode_workers: 256
chunked_prefill_size: 2048
max_total_tokens: 65536  # ample for this load, and quicker to simulate than the whole card

requests: 1000
rate: 100
input_tokens: 500-1500
output_tokens: 50-150

ttft_ms: 1000
tpot_ms: 25
