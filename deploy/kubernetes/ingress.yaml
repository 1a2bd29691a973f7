# The annotations are ingress-nginx's. Any other controller needs the same: websockets,
# no limit on bodies, no buffering, and a long read timeout.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: device-relay
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
spec:
  ingressClassName: nginx
  tls:
    - hosts: [relay.example.com]
      secretName: device-relay-tls
  rules:
    - host: relay.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: device-relay
                port: {name: http}
