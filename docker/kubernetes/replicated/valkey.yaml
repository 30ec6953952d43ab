apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-valkey
spec:
  replicas: 1  # it saves nothing and has no copy, since a lost page is only computed again
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: baton, role: valkey}
  template:
    metadata:
      labels: {app: baton, role: valkey}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: valkey
          image: valkey/valkey:8.1-alpine
          # Its limit is at least 1.3 times BATON_KV_STORE_SIZE.
          command: [valkey-server, --protected-mode, "no", --save, "", --maxmemory, 16gb, --maxmemory-policy, allkeys-lru]
          ports:
            - {name: pages, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: pages}
          resources:
            requests: {cpu: "1", memory: 18Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-valkey
spec:
  selector: {app: baton, role: valkey}
  ports:
    - {name: pages, port: 6379, targetPort: pages}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-valkey  # it has no password, and its pages are as private as the prompts
spec:
  podSelector:
    matchLabels: {app: baton, role: valkey}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: baton, role: prefill}
        - podSelector:
            matchLabels: {app: baton, role: decode}
