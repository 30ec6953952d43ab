# Two routers, three etcd members, a Valkey store and two workers, on this host's CPU. See docs/deployment.md.
name: baton
include: [common.yaml]

secrets:
  cluster_key: {environment: BATON_CLUSTER_KEY}
  api_key: {environment: BATON_API_KEY}

volumes:
  etcd-1:
  etcd-2:
  etcd-3:

# etcd and Valkey have no password here, so only those who need them are on their networks.
networks:
  state: {internal: true}
  pages: {internal: true}

x-router: &router
  extends: {file: templates.yaml, service: router}
  image: baton:cpu
  environment:
    BATON_STATE_STORE: etcd://etcd-1:2379,etcd-2:2379,etcd-3:2379
  networks: [default, state]
  depends_on: [prefill, decode, etcd-1, etcd-2, etcd-3]  # so that they outlive it, and its streams can finish

x-worker: &worker
  extends: {file: templates.yaml, service: cpu-worker}
  environment:
    BATON_ROUTER: tcp://router:30001,tcp://router-2:30001
    BATON_KV_PORT: "30002"
    BATON_KV_STORE: redis://valkey:6379
    BATON_KV_STORE_SIZE: "4"
  networks: [default, pages]
  depends_on: [valkey]

services:
  router:
    <<: *router
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}

  router-2:
    <<: *router
    ports: !override ["${BATON_PUBLISH_2:-30010}:30000"]

  prefill:
    <<: *worker
    command: [worker, --disaggregation-mode, prefill]

  decode:
    <<: *worker
    command: [worker, --disaggregation-mode, decode]

  etcd-1:
    extends: {file: templates.yaml, service: etcd}
    environment:
      ETCD_NAME: etcd-1
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-1:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-1:2380
    volumes: ["etcd-1:/data"]

  etcd-2:
    extends: {file: templates.yaml, service: etcd}
    environment:
      ETCD_NAME: etcd-2
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-2:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-2:2380
    volumes: ["etcd-2:/data"]

  etcd-3:
    extends: {file: templates.yaml, service: etcd}
    environment:
      ETCD_NAME: etcd-3
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd-3:2379
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd-3:2380
    volumes: ["etcd-3:/data"]

  valkey:
    extends: {file: templates.yaml, service: confined}
    image: valkey/valkey:8.1-alpine
    user: valkey
    # It saves nothing, since a lost page is only computed again. Its limit is at least 1.3 times the workers' own.
    command: [valkey-server, --bind, 0.0.0.0, --protected-mode, "no", --save, "", --maxmemory, 6gb, --maxmemory-policy, allkeys-lru]
    networks: [pages]
