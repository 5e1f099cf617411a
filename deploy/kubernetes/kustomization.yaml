# See docs/deploying.md. It needs a Secret named baton, with a REDIS_PASSWORD.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [redis.yaml, gateway.yaml, prefill.yaml, decode.yaml]
images:
  - { name: baton-serve, newName: registry.example.com/baton-serve, newTag: cuda }
configMapGenerator:
  - name: baton # takes any BATON_ variable
    literals:
      - MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - BATON_REDIS_URL=redis://redis:6379
      - BATON_REDIS_PASSWORD_FILE=/redis/password
