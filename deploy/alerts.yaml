# Prometheus alert rules for a pool. They expect the scrape job to be named device-relay.
# Every replica reports the whole pool's gauges, so those take the max; counters are each replica's own, so those are summed.
groups:
  - name: device-relay
    rules:
      - alert: DeviceRelayDown
        expr: up{job="device-relay"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}.
          description: Check that the relay runs, and that the viewer token in the scrape config has not expired.
      - alert: DeviceRelayDatabaseDown
        expr: device_relay_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The database does not answer {{ $labels.instance }}.
          description: No lease can start or end until it does.
      - alert: DeviceRelayNoReadyHost
        expr: max by (job) (device_relay_hosts{state="ready"}) == 0 and max by (job) (device_relay_hosts) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No host takes leases.
          description: Run 'device-relay status' for each host's reason.
      - alert: DeviceRelayHostsOut
        expr: max by (job, state) (device_relay_hosts{state=~"offline|unhealthy"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Hosts that are {{ $labels.state }}: {{ $value }}."
          description: Run 'device-relay hosts list --state {{ $labels.state }}' for the reasons.
      - alert: DeviceRelayTunnelsFlap
        expr: sum by (job) (increase(device_relay_host_connects_total[15m])) > 5 + 3 * max by (job) (sum by (job, instance) (device_relay_hosts))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Hosts keep losing their tunnels.
          description: Run 'device-relay events --kind host.offline', and check the idle timeout of any proxy in front.
      - alert: DeviceRelayLongWaits
        expr: max by (job) (device_relay_queue_longest_wait_seconds) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests wait over a minute for a device.
          description: Run 'device-relay queue list' for what they wait for.
      - alert: DeviceRelayRequestsUnserved
        expr: sum by (job) (increase(device_relay_lease_ends_total{cause="timed-out"}[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Requests run out of time in the queue.
          description: Run 'device-relay usage' for whose they are, and add hosts or raise limits.
      - alert: DeviceRelayLeasesLost
        expr: sum by (job) (increase(device_relay_lease_ends_total{cause=~"host-lost|host-failed"}[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Jobs lose their devices to failing hosts.
          description: Run 'device-relay events --kind lease.ended --search host-' for the hosts.
