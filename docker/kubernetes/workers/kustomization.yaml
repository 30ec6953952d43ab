# The workers of both set-ups. They dial every address of the Service baton-workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [prefill.yaml, decode.yaml]
