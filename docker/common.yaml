# What every compose file includes: volumes and the monitoring profile.

volumes:
  cache:  # models and compiled kernels
  weights:  # one copy of an update for all containers, and the router's state
  shm:  # the CPU workers' one copy of the weights; it takes only the memory that they need
    driver_opts: {type: tmpfs, device: tmpfs, o: "size=50%,mode=1777"}
  prometheus:

services:
  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.3.1
    restart: unless-stopped
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    environment:  # anyone on this host may look, and there is no account with a default password
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/baton.json
    volumes:
      - ./monitoring/datasources.yaml:/etc/grafana/provisioning/datasources/baton.yaml:ro
      - ./monitoring/dashboards.yaml:/etc/grafana/provisioning/dashboards/baton.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/baton.json:ro
