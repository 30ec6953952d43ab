apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-decode
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # needs no spare GPU
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: {app: baton, role: decode}
  template:
    metadata:
      labels: {app: baton, role: decode}
    spec:
      enableServiceLinks: false  # or the router's Service would set BATON_PORT
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30  # on SIGTERM a worker hands its work over, and exits
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: decode
          image: baton:cuda
          args: [worker, --disaggregation-mode, decode, --device, cuda, --router, "tcp://baton-workers:30001"]
          envFrom:
            - configMapRef: {name: baton}
          env:
            - {name: BATON_HEALTH_DIR, value: /tmp/health}
            - {name: BATON_KV_PORT, value: "30002"}  # and the next, for each further rank
          ports:
            - {name: kv, containerPort: 30002}
          startupProbe:
            exec: {command: [baton, health, --health-dir, /tmp/health]}
            timeoutSeconds: 10
            failureThreshold: 180  # half an hour to download and load
          readinessProbe:
            exec: {command: [baton, health, --health-dir, /tmp/health]}
            timeoutSeconds: 10
          livenessProbe:
            exec: {command: [baton, health, --health-dir, /tmp/health]}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: keys, mountPath: /run/keys, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: weights, mountPath: /weights}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: keys
          secret:
            secretName: baton-keys
            items: [{key: cluster_key, path: cluster_key}]
        - {name: cache, emptyDir: {}}
        - {name: weights, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-decode
spec:
  maxUnavailable: 1  # so that a drained node's requests have somewhere to go
  selector:
    matchLabels: {app: baton, role: decode}
