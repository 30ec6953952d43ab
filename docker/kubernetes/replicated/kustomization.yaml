apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [routers.yaml, etcd.yaml, valkey.yaml, ../workers]
images:
  - {name: baton, newName: registry.example.com/baton}  # where you pushed the cpu and cuda tags
configMapGenerator:
  - name: baton
    literals:  # settings for every pod
      - BATON_MODEL_PATH=HuggingFaceTB/SmolLM2-360M-Instruct
      - BATON_CLUSTER_KEY_FILE=/run/keys/cluster_key
      - BATON_KV_STORE=redis://baton-valkey:6379
      - BATON_KV_STORE_SIZE=12
