# One file for a router and workers that are started one at a time, in any order:
#   baton router --config configs/separate.yaml
#   baton worker --config configs/separate.yaml --disaggregation-mode prefill
#   baton worker --config configs/separate.yaml --disaggregation-mode decode
model_path: HuggingFaceTB/SmolLM2-135M-Instruct
worker_endpoint: tcp://127.0.0.1:30001  # the router listens here
router: tcp://127.0.0.1:30001  # and the workers dial it

# Workers started by hand do not know of each other, so tell them what they share.
workers_per_host: 2
host_memory: 4  # GiB
