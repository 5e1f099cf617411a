# One worker on two hosts of eight cards. It needs the LeaderWorkerSet controller. List it in
# kustomization.yaml, in place of decode.yaml. NCCL needs the cluster's RDMA devices added here.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: { name: baton-multi-host }
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart # the ranks end together, and must start together
    leaderTemplate:
      metadata: &metadata
        labels: { app: baton, role: multi-host }
      spec:
        <<: &pod
          enableServiceLinks: false # the Service would become a variable BATON_PORT
          terminationGracePeriodSeconds: 45 # a drain takes up to 30
          securityContext: { runAsNonRoot: true, fsGroup: 1000 }
          volumes:
            - { name: cache, emptyDir: {} }
            - { name: shm, emptyDir: { medium: Memory } } # for NCCL
            - name: redis
              secret: { secretName: baton, items: [{ key: REDIS_PASSWORD, path: password }] }
        containers:
          - <<: &container
              name: decode
              image: baton-serve
              args:
                [decode, $(MODEL), --port, "7000", --probe-port, "7100", --device, cuda,
                 --tensor-parallel-size, "8", --pipeline-parallel-size, "2",
                 --nnodes, $(LWS_GROUP_SIZE), --node-rank, $(LWS_WORKER_INDEX),
                 --master-addr, $(LWS_LEADER_ADDRESS)]
              env:
                - { name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64 } # GKE's driver
              envFrom:
                - configMapRef: { name: baton }
                - secretRef: { name: baton }
              resources:
                requests: { cpu: "32", memory: 128Gi }
                limits: { nvidia.com/gpu: 8 }
              volumeMounts:
                - { name: cache, mountPath: /cache }
                - { name: shm, mountPath: /dev/shm }
                - { name: redis, mountPath: /redis }
            ports: [{ name: probes, containerPort: 7100 }]
            startupProbe: # two hours to download and load
              httpGet: { path: /ready, port: probes }
              failureThreshold: 720
            livenessProbe:
              httpGet: { path: /health, port: probes }
              timeoutSeconds: 5
            readinessProbe:
              httpGet: { path: /ready, port: probes }
              timeoutSeconds: 5
    workerTemplate: # it needs no probes: the first host watches it
      metadata: *metadata
      spec:
        <<: *pod
        containers: [*container]
---
# NCCL, Gloo and torch's store check no secret, so only these pods may reach their ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: baton-multi-host }
spec:
  podSelector:
    matchLabels: { app: baton, role: multi-host }
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: baton, role: multi-host }
    - from:
        - podSelector:
            matchLabels: { app: baton }
      ports: [{ port: 7000, endPort: 7099 }] # control and KV
    - ports: [{ port: 7100 }] # probes and metrics
