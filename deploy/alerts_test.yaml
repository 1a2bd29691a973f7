# Run with: promtool test rules alerts_test.yaml
rule_files: [alerts.yaml]
tests:
  - name: a healthy pool, and one that is still empty, raise nothing
    interval: 1m
    input_series:
      - {series: 'up{job="device-relay",instance="a"}', values: 1x30}
      - {series: 'device_relay_store_up{job="device-relay",instance="a"}', values: 1x30}
      - {series: 'device_relay_hosts{job="device-relay",instance="a",state="ready"}', values: 20x30}
      - {series: 'device_relay_hosts{job="device-relay",instance="a",state="offline"}', values: 0x20 2x3 0x10}
      - {series: 'device_relay_hosts{job="empty",instance="b",state="ready"}', values: 0x30}
      - {series: 'device_relay_host_connects_total{job="device-relay",instance="a"}', values: 20x20 40x10}
      - {series: 'device_relay_queue_longest_wait_seconds{job="device-relay",instance="a"}', values: 20x30}
      - {series: 'device_relay_lease_ends_total{job="device-relay",instance="a",cause="released"}', values: 0+50x30}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}
  - name: each rule fires once, however many replicas report
    interval: 1m
    input_series:
      - {series: 'up{job="device-relay",instance="c"}', values: 0x30}
      - {series: 'device_relay_store_up{job="device-relay",instance="a"}', values: 0x30}
      - {series: 'device_relay_hosts{job="device-relay",instance="a",state="ready"}', values: 0x30}
      - {series: 'device_relay_hosts{job="device-relay",instance="a",state="offline"}', values: 2x30}
      - {series: 'device_relay_hosts{job="device-relay",instance="b",state="offline"}', values: 2x30}
      - {series: 'device_relay_host_connects_total{job="device-relay",instance="a"}', values: 0+2x30}
      - {series: 'device_relay_queue_longest_wait_seconds{job="device-relay",instance="a"}', values: 200x30}
      - {series: 'device_relay_lease_ends_total{job="device-relay",instance="a",cause="timed-out"}', values: 0+1x30}
      - {series: 'device_relay_lease_ends_total{job="device-relay",instance="b",cause="host-lost"}', values: 0+1x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="DeviceRelayDown"}', value: 1}
          - {labels: '{alertname="DeviceRelayDatabaseDown"}', value: 1}
          - {labels: '{alertname="DeviceRelayNoReadyHost"}', value: 1}
          - {labels: '{alertname="DeviceRelayHostsOut"}', value: 1}
          - {labels: '{alertname="DeviceRelayTunnelsFlap"}', value: 1}
          - {labels: '{alertname="DeviceRelayLongWaits"}', value: 1}
          - {labels: '{alertname="DeviceRelayRequestsUnserved"}', value: 1}
          - {labels: '{alertname="DeviceRelayLeasesLost"}', value: 1}
