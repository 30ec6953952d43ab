apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: baton-router
spec:
  replicas: 2
  serviceName: baton-workers
  podManagementPolicy: Parallel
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
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: baton, role: router}
      containers:
        - name: router
          image: baton:cpu
          args: [router, --host, 0.0.0.0, --port, "30000", --worker-endpoint, "tcp://0.0.0.0:30001"]
          envFrom:
            - configMapRef: {name: baton}
          env:
            - {name: BATON_API_KEY_FILE, value: /run/keys/api_key}
            - name: BATON_STATE_STORE
              value: etcd://baton-etcd-0.baton-etcd:2379,baton-etcd-1.baton-etcd:2379,baton-etcd-2.baton-etcd:2379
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
  volumeClaimTemplates:
    - metadata: {name: weights}  # etcd only names updated weights; each router keeps a copy
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 40Gi}  # two copies of an 8B model
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: baton, role: router}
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
  clusterIP: None  # so its name has every router's address, and a worker dials them all
  selector: {app: baton, role: router}
  publishNotReadyAddresses: true  # a router needs its workers to become ready, and to finish its streams
  ports:
    - {name: workers, port: 30001, targetPort: workers}
