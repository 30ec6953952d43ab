apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-router
spec:
  replicas: 1
  strategy: {type: Recreate}  # its state is in a folder; replicated/ has two routers and etcd
  selector:
    matchLabels: {app: baton, role: router}
  template:
    metadata:
      labels: {app: baton, role: router}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "30000"}
    spec:
      enableServiceLinks: false  # or the Service would set BATON_PORT
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45  # the preStop pause, and then --shutdown-timeout, 30 s
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: router
          image: baton:cpu
          args: [router, --host, 0.0.0.0, --port, "30000", --worker-endpoint, "tcp://0.0.0.0:30001"]
          envFrom:
            - configMapRef: {name: baton}
          env:
            - {name: BATON_API_KEY_FILE, value: /run/keys/api_key}
          ports:
            - {name: http, containerPort: 30000}
            - {name: workers, containerPort: 30001}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 300
          # Not /ready: a paused fleet would leave the Service, and nobody could call /continue_generation.
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}  # until the Service has stopped sending new clients
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: keys, mountPath: /run/keys, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: weights, mountPath: /weights}
      volumes:
        - name: keys
          secret: {secretName: baton-keys}
        - {name: cache, emptyDir: {}}
        - name: weights
          persistentVolumeClaim: {claimName: baton-state}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: baton-state  # updated weights, a pause and drains must outlive the router's pod
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 40Gi}  # two copies of an 8B model
---
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  selector: {app: baton, role: router}
  ports:
    - {name: http, port: 30000, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-workers
spec:
  selector: {app: baton, role: router}
  publishNotReadyAddresses: true  # a router that is finishing its streams needs its workers
  ports:
    - {name: workers, port: 30001, targetPort: workers}
