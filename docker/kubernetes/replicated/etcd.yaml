apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: baton-etcd
spec:
  replicas: 3
  serviceName: baton-etcd
  podManagementPolicy: Parallel  # none is ready until two have met
  selector:
    matchLabels: {app: baton, role: etcd}
  template:
    metadata:
      labels: {app: baton, role: etcd}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: baton, role: etcd}
      containers:
        - name: etcd
          image: quay.io/coreos/etcd:v3.5.21
          command:
            - etcd
            - --name=$(POD)
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --listen-peer-urls=http://0.0.0.0:2380
            - --advertise-client-urls=http://$(POD).baton-etcd:2379
            - --initial-advertise-peer-urls=http://$(POD).baton-etcd:2380
            - --initial-cluster=baton-etcd-0=http://baton-etcd-0.baton-etcd:2380,baton-etcd-1=http://baton-etcd-1.baton-etcd:2380,baton-etcd-2=http://baton-etcd-2.baton-etcd:2380
            - --auto-compaction-retention=1h
          env:
            - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports:
            - {name: clients, containerPort: 2379}
            - {name: peers, containerPort: 2380}
          readinessProbe:
            httpGet: {path: /health, port: clients}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-etcd
spec:
  clusterIP: None
  selector: {app: baton, role: etcd}
  publishNotReadyAddresses: true  # members find each other by these names
  ports:
    - {name: clients, port: 2379, targetPort: clients}
    - {name: peers, port: 2380, targetPort: peers}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: baton, role: etcd}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-etcd  # it has no password, and whoever writes to it controls the fleet
spec:
  podSelector:
    matchLabels: {app: baton, role: etcd}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: baton, role: router}
        - podSelector:
            matchLabels: {app: baton, role: etcd}
