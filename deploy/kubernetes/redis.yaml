# It stores nothing: after a restart the workers fill it again.
apiVersion: apps/v1
kind: Deployment
metadata: { name: redis }
spec:
  strategy: { type: Recreate } # two at once would each list half of the workers
  selector:
    matchLabels: { app: baton-redis }
  template:
    metadata:
      labels: { app: baton-redis }
    spec:
      containers:
        - name: redis
          image: redis:7-alpine
          args: [--save, "", --appendonly, "no", --protected-mode, "no"]
          readinessProbe:
            tcpSocket: { port: 6379 }
---
apiVersion: v1
kind: Service
metadata: { name: redis }
spec:
  selector: { app: baton-redis }
  ports: [{ port: 6379 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: redis }
spec:
  podSelector:
    matchLabels: { app: baton-redis }
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: baton }
