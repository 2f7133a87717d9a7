# For `promtool test rules`. Each alert fires for "bad", and not for what only looks like it.
rule_files: [../packaging/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'vhost_user_tap_up{socket="bad"}', values: 1 0x20 }
      - { series: 'vhost_user_tap_up{socket="restarts"}', values: 1x19 0 }
      - { series: 'vhost_user_tap_connected{tap="bad"}', values: 1x20 }
      - { series: 'vhost_user_tap_connected{tap="good"}', values: 1x20 }
      - { series: 'vhost_user_tap_connected{tap="idle"}', values: 0x20 }
      - { series: 'vhost_user_tap_stalled_pairs{tap="bad"}', values: 1x20 }
      - { series: 'vhost_user_tap_stalled_pairs{tap="good"}', values: 0x17 1x2 }
      - { series: 'vhost_user_tap_slow_pairs{tap="bad"}', values: 2x20 }
      - { series: 'vhost_user_tap_slow_pairs{tap="good"}', values: 0x10 1x9 }
      - { series: 'vhost_user_tap_device_tx_dropped_total{tap="bad"}', values: 0+6000x20 }
      - { series: 'vhost_user_tap_device_shed_total{tap="bad"}', values: 0x20 }
      - { series: 'vhost_user_tap_device_tx_dropped_total{tap="good"}', values: 0+6000x20 }
      - { series: 'vhost_user_tap_device_shed_total{tap="good"}', values: 0+6000x20 }
      - { series: 'vhost_user_tap_link_up{tap="bad"}', values: 1x20 }
      - { series: 'vhost_user_tap_link_forwarding{tap="bad"}', values: 0x20 }
      - { series: 'vhost_user_tap_link_forwarding{tap="idle"}', values: 0x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: VhostUserTapDown
        exp_alerts:
          - exp_labels: { socket: bad }
            exp_annotations: { summary: "The backend on bad is dead or hung." }
      - eval_time: 20m
        alertname: VhostUserTapGuestStalled
        exp_alerts:
          - exp_labels: { tap: bad }
            exp_annotations: { summary: "The guest on bad takes no frames." }
      - eval_time: 20m
        alertname: VhostUserTapGuestSlow
        exp_alerts:
          - exp_labels: { tap: bad }
            exp_annotations: { summary: "The guest on bad is too slow for its traffic." }
      - eval_time: 20m
        alertname: VhostUserTapRingOverflows
        exp_alerts:
          - exp_labels: { tap: bad }
            exp_annotations: { summary: "bad drops frames blindly; run vhost-user-tap check." }
      - eval_time: 20m
        alertname: VhostUserTapCutOff
        exp_alerts:
          - exp_labels: { tap: bad }
            exp_annotations: { summary: "bad is down, or its bridge port does not forward." }
