# Prometheus rules for the metrics of vhost-user-tap-metrics.timer.
groups:
  - name: vhost-user-tap
    rules:
      - alert: VhostUserTapDown
        expr: vhost_user_tap_up == 0
        for: 2m
        annotations:
          summary: The backend on {{ $labels.socket }} is dead or hung.

      - alert: VhostUserTapGuestStalled
        expr: vhost_user_tap_stalled_pairs > 0
        for: 5m
        annotations:
          summary: The guest on {{ $labels.tap }} takes no frames.

      - alert: VhostUserTapGuestSlow
        expr: vhost_user_tap_slow_pairs > 0
        for: 15m
        annotations:
          summary: The guest on {{ $labels.tap }} is too slow for its traffic.

      # The backend sheds frames on purpose, so those do not count.
      - alert: VhostUserTapRingOverflows
        expr: >
          rate(vhost_user_tap_device_tx_dropped_total[5m]) - rate(vhost_user_tap_device_shed_total[5m]) > 1
          and vhost_user_tap_connected == 1
        for: 10m
        annotations:
          summary: "{{ $labels.tap }} drops frames blindly; run vhost-user-tap check."

      - alert: VhostUserTapCutOff
        expr: (vhost_user_tap_link_up == 0 or vhost_user_tap_link_forwarding == 0) and vhost_user_tap_connected == 1
        for: 5m
        annotations:
          summary: "{{ $labels.tap }} is down, or its bridge port does not forward."
