# Two relays on a PostgreSQL database of yours. Push the image, set its name, the
# public URL and the proxy's range below, and then:
#
#   kubectl create secret generic device-relay --from-literal database-url=postgres://...
#   kubectl apply -f deploy/kubernetes/
#   kubectl exec deploy/device-relay -- device-relay tokens create --role host
apiVersion: apps/v1
kind: Deployment
metadata:
  name: device-relay
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: device-relay
  template:
    metadata:
      labels:
        app.kubernetes.io/name: device-relay
    spec:
      # A Service named device-relay would otherwise set DEVICE_RELAY_* variables.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than --shutdown-grace, in which running commands finish.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: device-relay
      containers:
        - name: relay
          image: registry.example.com/device-relay:v1.0.0
          ports:
            - name: http
              containerPort: 4310
          env:
            - name: DEVICE_RELAY_PUBLIC_URL
              value: https://relay.example.com
            # The addresses of the ingress controller.
            - name: DEVICE_RELAY_TRUSTED_PROXY
              value: 10.244.0.0/16
            # The ingress does the TLS, and traffic inside the cluster is plain.
            - name: DEVICE_RELAY_ALLOW_INSECURE
              value: "true"
            - name: DEVICE_RELAY_DATABASE_URL
              valueFrom:
                secretKeyRef:
                  name: device-relay
                  key: database-url
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            # With IPv6 pods, write http://[$(POD_IP)]:4310.
            - name: DEVICE_RELAY_ADVERTISE_URL
              value: http://$(POD_IP):4310
          # Migrating the schema may take a while.
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            # The ingress stops sending requests before the relay stops taking them.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # Only cached uploads are here. The pool's state is in PostgreSQL.
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: device-relay
spec:
  selector:
    app.kubernetes.io/name: device-relay
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: device-relay
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: device-relay
