# One prefill worker and one decode worker on this host:
#   baton serve --config configs/default.yaml
# Every key is also a flag and a BATON_ variable. docs/reference.md lists them.
version: 1
model_path: HuggingFaceTB/SmolLM2-360M-Instruct
host: 127.0.0.1
port: 30000
prefill_workers: 1
decode_workers: 1
