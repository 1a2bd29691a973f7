# The relay. Host agents run on the machines that have the devices, not in a container.
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH VERSION=dev
RUN mkdir -p out/data && CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build \
    -ldflags "-s -w -X github.com/device-relay/device-relay/cli.release=$VERSION" -o out/device-relay ./cli/device-relay

# It has certificate authorities and /tmp, and no shell.
FROM gcr.io/distroless/static-debian12:nonroot
COPY --from=build /src/out/device-relay /usr/local/bin/device-relay
COPY --from=build --chown=65532:65532 /src/out/data /data
USER 65532:65532
ENV DEVICE_RELAY_LISTEN=:4310 DEVICE_RELAY_DATA_DIR=/data
VOLUME /data
EXPOSE 4310
HEALTHCHECK --interval=15s --timeout=10s --start-period=30s CMD ["/usr/local/bin/device-relay", "probe"]
ENTRYPOINT ["/usr/local/bin/device-relay"]
CMD ["serve"]
