apiVersion: apps/v1
kind: Deployment
metadata: { name: baton-gateway }
spec:
  replicas: 2
  selector:
    matchLabels: { app: baton, role: gateway }
  template:
    metadata:
      labels: { app: baton, role: gateway }
    spec:
      enableServiceLinks: false # the Service would become a variable BATON_PORT
      terminationGracePeriodSeconds: 45 # a drain takes up to 30
      securityContext: { runAsNonRoot: true }
      containers:
        - name: gateway
          image: baton-serve
          args: [gateway, $(MODEL), --port, "8000"]
          envFrom:
            - configMapRef: { name: baton }
            - secretRef: { name: baton }
          ports: [{ name: http, containerPort: 8000 }]
          resources:
            requests: { cpu: "1", memory: 1Gi }
          volumeMounts:
            - { name: redis, mountPath: /redis }
          startupProbe:
            httpGet: { path: /health, port: http }
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
          lifecycle:
            preStop: # until the Service has stopped sending here
              exec: { command: [sleep, "5"] }
      volumes:
        - name: redis
          secret: { secretName: baton, items: [{ key: REDIS_PASSWORD, path: password }] }
---
apiVersion: v1
kind: Service
metadata: { name: baton }
spec:
  selector: { app: baton, role: gateway }
  ports: [{ name: http, port: 8000 }]
