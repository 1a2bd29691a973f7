# One relay on SQLite, with a certificate from Let's Encrypt. The DNS name must
# point at this machine, and port 443 must be open.
#
#   export RELAY_DOMAIN=relay.example.com
#   docker compose -f deploy/compose.yaml up -d --build
#   docker compose -f deploy/compose.yaml exec relay device-relay tokens create --role host
name: device-relay

services:
  relay:
    build: ..
    image: device-relay
    restart: unless-stopped
    ports:
      - "443:4310"
    environment:
      DEVICE_RELAY_ACME_DOMAIN: ${RELAY_DOMAIN:?set it to the DNS name of the relay}
      DEVICE_RELAY_PUBLIC_URL: https://${RELAY_DOMAIN}
    volumes:
      - data:/data
    # Longer than --shutdown-grace, in which running commands finish.
    stop_grace_period: 1m
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  data:
