# The services that the compose files extend.

# Stops at once if a key is missing. Here, unlike in a compose file, `docker compose config` does not print them.
x-required:
  - ${BATON_CLUSTER_KEY:?set it to a random key, from `openssl rand -hex 32`}
  - ${BATON_API_KEY:?set it to the key that clients must send, from `openssl rand -hex 32`}

services:
  confined:
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local  # unlike the default, it rotates

  baton:
    extends: confined
    pull_policy: never  # the router's service builds the image
    env_file:
      - {path: baton.env, required: false}
    environment:
      BATON_MODEL_PATH: ${BATON_MODEL_PATH:-HuggingFaceTB/SmolLM2-360M-Instruct}
      BATON_CLUSTER_KEY_FILE: /run/secrets/cluster_key
    secrets:
      - {source: cluster_key, mode: 0444}  # root owns the file, and Baton is not root
    volumes:
      - cache:/cache
      - weights:/weights
    healthcheck:
      interval: 10s
      timeout: 10s
      retries: 3
      start_period: 30m  # for a first download

  router:
    extends: baton
    command: [router, --host, 0.0.0.0, --port, "30000", --worker-endpoint, "tcp://0.0.0.0:30001"]
    environment:
      BATON_API_KEY_FILE: /run/secrets/api_key
    secrets:
      - {source: api_key, mode: 0444}
    ports: ["${BATON_PUBLISH:-30000}:30000"]
    healthcheck:
      test: [CMD, baton, health, --url, "http://127.0.0.1:30000"]
    stop_grace_period: 40s  # streams get --shutdown-timeout, 30 s

  worker:
    extends: baton
    environment:
      BATON_ROUTER: tcp://router:30001
      BATON_HEALTH_DIR: /tmp/health
    healthcheck:
      test: [CMD, baton, health, --health-dir, /tmp/health]
    stop_grace_period: 15s

  cpu-worker:
    extends: worker
    image: baton:cpu
    environment:
      BATON_DEVICE: cpu
      BATON_WORKERS_PER_HOST: ${BATON_WORKERS_PER_HOST:-3}  # each sees all the memory; this leaves room to add one
    volumes:
      # Workers share their weights, and lend each other idle cores, through files in shared memory.
      - {type: volume, source: shm, target: /dev/shm, volume: {nocopy: true}}

  gpu-worker:
    extends: worker
    image: baton:cuda
    environment:
      BATON_DEVICE: cuda
    shm_size: 2gb  # for NCCL
    ulimits: {memlock: -1}

  etcd:
    extends: confined
    image: quay.io/coreos/etcd:v3.5.21
    command: [etcd]
    environment:
      ETCD_DATA_DIR: /data/etcd
      ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
      ETCD_LISTEN_PEER_URLS: http://0.0.0.0:2380
      ETCD_INITIAL_CLUSTER: etcd-1=http://etcd-1:2380,etcd-2=http://etcd-2:2380,etcd-3=http://etcd-3:2380
      ETCD_AUTO_COMPACTION_RETENTION: 1h
    networks: [state]
