# Two relays on PostgreSQL, behind Caddy, which gets the certificate. The DNS name
# must point at this machine, and ports 80 and 443 must be open.
#
#   printf 'RELAY_DOMAIN=relay.example.com\nPOSTGRES_PASSWORD=%s\n' "$(openssl rand -hex 24)" >deploy/.env
#   docker compose -f deploy/compose.replicas.yaml up -d --build
#   docker compose -f deploy/compose.replicas.yaml exec relay-a device-relay tokens create --role host
name: device-relay-replicas

x-relay: &relay
  build: ..
  restart: unless-stopped
  depends_on:
    postgres:
      condition: service_healthy
  # Longer than --shutdown-grace, in which running commands finish.
  stop_grace_period: 1m
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-relay-environment: &relay-environment
  DEVICE_RELAY_DATABASE_URL: postgres://relay@postgres/relay?sslmode=disable
  PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a long random string}
  DEVICE_RELAY_PUBLIC_URL: https://${RELAY_DOMAIN:?set it to the DNS name of the relay}
  # Plain HTTP stays inside the network below, which only these containers share.
  DEVICE_RELAY_ALLOW_INSECURE: "true"
  DEVICE_RELAY_TRUSTED_PROXY: 172.29.43.0/24

services:
  relay-a:
    <<: *relay
    environment:
      <<: *relay-environment
      DEVICE_RELAY_ADVERTISE_URL: http://relay-a:4310
    volumes:
      - relay-a:/data

  relay-b:
    <<: *relay
    environment:
      <<: *relay-environment
      DEVICE_RELAY_ADVERTISE_URL: http://relay-b:4310
    volumes:
      - relay-b:/data

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: relay
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that sets the database up listens on a socket only.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, relay]
      interval: 5s

  caddy:
    image: caddy:2
    restart: unless-stopped
    ports:
      - "80:80"
      - "443:443"
    environment:
      RELAY_DOMAIN: ${RELAY_DOMAIN}
      RELAY_UPSTREAMS: relay-a:4310 relay-b:4310
    volumes:
      - ./Caddyfile:/etc/caddy/Caddyfile:ro
      - caddy:/data

networks:
  default:
    ipam:
      config:
        - subnet: 172.29.43.0/24

volumes:
  relay-a:
  relay-b:
  postgres:
  caddy:
