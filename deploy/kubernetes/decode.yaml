apiVersion: apps/v1
kind: Deployment
metadata: { name: baton-decode }
spec:
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 } # needs a spare card
  selector:
    matchLabels: { app: baton, role: decode }
  template:
    metadata:
      labels: { app: baton, role: decode }
    spec:
      enableServiceLinks: false # the Service would become a variable BATON_PORT
      terminationGracePeriodSeconds: 45 # a drain takes up to 30
      securityContext: { runAsNonRoot: true, fsGroup: 1000 }
      containers:
        - name: decode
          image: baton-serve
          args: [decode, $(MODEL), --port, "7000", --probe-port, "7100", --device, cuda]
          env:
            - { name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64 } # GKE's driver
          envFrom:
            - configMapRef: { name: baton }
            - secretRef: { name: baton }
          ports: [{ name: probes, containerPort: 7100 }]
          resources:
            requests: { cpu: "4", memory: 16Gi } # for each card, plus --host-cache-gb
            limits: { nvidia.com/gpu: 1 } # as many as --tensor-parallel-size
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: shm, mountPath: /dev/shm }
            - { name: redis, mountPath: /redis }
          startupProbe: # 30 minutes to download and load
            httpGet: { path: /ready, port: probes }
            failureThreshold: 180
          livenessProbe:
            httpGet: { path: /health, port: probes }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /ready, port: probes }
            timeoutSeconds: 5
      volumes:
        - { name: cache, emptyDir: {} }
        - { name: shm, emptyDir: { medium: Memory } } # for NCCL
        - name: redis
          secret: { secretName: baton, items: [{ key: REDIS_PASSWORD, path: password }] }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: { name: baton-decode }
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: baton-decode }
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: { name: "baton:worker_requests_running" }
        target: { type: AverageValue, averageValue: "96" }
  behavior:
    scaleDown: { stabilizationWindowSeconds: 600 } # a new worker takes minutes
