# For `promtool test rules`. Each case lists all that fires at a time, so it shows as well that
# the other alerts stay quiet. Series have a sample a minute.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: an election is no alarm, and no leader is, whether the schedulers answer or not
    interval: 1m
    input_series:
      - { series: 'coppice_raft_is_leader{job="coppice-scheduler", instance="s1"}', values: 1 1 0x8 stale }
      - { series: 'coppice_raft_is_leader{job="coppice-scheduler", instance="s2"}', values: 0 0 0 1 1 1 0x4 stale }
    promql_expr_test:
      - { eval_time: 2m, expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: [] }
      - { eval_time: 5m, expr: *firing, exp_samples: [] }
      - { eval_time: 8m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceNoLeader"}', value: 1 }] }
      - { eval_time: 20m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceNoLeader"}', value: 1 }] }

  - name: a scheduler may restart, but not stay away
    interval: 1m
    input_series:
      - &leader { series: 'coppice_raft_is_leader{job="coppice-scheduler"}', values: 1x90 }
      - { series: 'coppice_raft_voters{instance="s1"}', values: 3x30 }
      - { series: 'coppice_raft_voters{instance="s2"}', values: 3x30 }
      - { series: 'coppice_raft_voters_answering{instance="s1"}', values: 3 2 2 2 3x5 2x20 }
    promql_expr_test:
      - { eval_time: 3m, expr: *firing, exp_samples: [] }
      - { eval_time: 9m, expr: *firing, exp_samples: [] }
      - { eval_time: 16m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceSchedulerMissing"}', value: 1 }] }

  - name: slow commits count, and slow uploads do not
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_phase_duration_seconds_bucket{phase="commit", le="0.5"}', values: 0+100x20 2000+50x20 }
      - { series: 'coppice_phase_duration_seconds_bucket{phase="commit", le="1.0"}', values: 0+100x20 2000+100x20 }
      - { series: 'coppice_phase_duration_seconds_bucket{phase="commit", le="+Inf"}', values: 0+100x20 2000+100x20 }
      - { series: 'coppice_phase_duration_seconds_bucket{phase="upload", le="0.5"}', values: 0x40 }
      - { series: 'coppice_phase_duration_seconds_bucket{phase="upload", le="1.0"}', values: 0+100x40 }
      - { series: 'coppice_phase_duration_seconds_bucket{phase="upload", le="+Inf"}', values: 0+100x40 }
    promql_expr_test:
      - { eval_time: 20m, expr: *firing, exp_samples: [] }
      - { eval_time: 40m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceSlowCommits"}', value: 1 }] }

  - name: a worker that was declared lost is no longer news
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_workers{condition="unreachable"}', values: 0 1 0 0 1x5 0x10 }
      - { series: 'coppice_workers{condition="lost"}', values: 0x9 1x10 }
    promql_expr_test:
      - { eval_time: 1m, expr: *firing, exp_samples: [] }
      - { eval_time: 7m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceWorkerUnreachable"}', value: 1 }] }
      - { eval_time: 15m, expr: *firing, exp_samples: [] }

  - name: any one resource can fill the fleet
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_fleet_memory_bytes{kind="offered"}', values: 100x90 }
      - { series: 'coppice_fleet_memory_bytes{kind="reserved"}', values: 80x19 95x19 80x50 }
      - { series: 'coppice_fleet_disk_bytes{kind="offered"}', values: 100x90 }
      - { series: 'coppice_fleet_disk_bytes{kind="reserved"}', values: 80x39 95x19 80x30 }
      - { series: 'coppice_fleet_vcpus{kind="offered"}', values: 100x90 }
      - { series: 'coppice_fleet_vcpus{kind="reserved"}', values: 80x59 95x19 80x10 }
    promql_expr_test:
      - { eval_time: 19m, expr: *firing, exp_samples: [] }
      - { eval_time: 38m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceFleetNearlyFull"}', value: 1 }] }
      - { eval_time: 58m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceFleetNearlyFull"}', value: 1 }] }
      - { eval_time: 78m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceFleetNearlyFull"}', value: 1 }] }
      - { eval_time: 85m, expr: *firing, exp_samples: [] }

  - name: neither users' mistakes nor their servers' failures are the API's
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_gateway_requests_total{route="/v1/sandboxes", status="201"}', values: 0+100x40 }
      - { series: 'coppice_gateway_requests_total{route="/v1/sandboxes", status="404"}', values: 0+100x40 }
      - { series: 'coppice_gateway_requests_total{route="/v1/sandboxes", status="503"}', values: 0+1x19 20+50x20 }
      - { series: 'coppice_gateway_requests_total{route="port", status="5xx"}', values: 0+500x40 }
      - { series: 'coppice_gateway_requests_total{route="/readyz", status="503"}', values: 0+500x40 }
      - { series: 'coppice_gateway_requests_total{route="/readyz", status="200"}', values: 0+5000x40 }
    promql_expr_test:
      - { eval_time: 19m, expr: *firing, exp_samples: [] }
      - { eval_time: 40m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceApiErrors"}', value: 1 }] }

  - name: a few retries pass, and an outage shows in a worker's own requests or its pager's
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_store_requests_total{instance="w1", outcome="ok"}', values: 0+100x10 1000x10 }
      - { series: 'coppice_store_requests_total{instance="w1", outcome="failed"}', values: 0+2x9 20+100x10 }
      - { series: 'coppice_pager_store_requests_total{instance="w2", outcome="ok"}', values: 0+100x10 1000x10 }
      - { series: 'coppice_pager_store_requests_total{instance="w2", outcome="failed"}', values: 0+2x9 20+100x10 }
    promql_expr_test:
      - { eval_time: 10m, expr: *firing, exp_samples: [] }
      - { eval_time: 18m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceStoreFailing"}', value: 2 }] }

  - name: a pager's crash shows for a while, and its upgrade never
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_pager_restarts_total{instance="w1", cause="upgrade"}', values: 0 1x30 }
      - { series: 'coppice_pager_restarts_total{instance="w1", cause="crash"}', values: 0x4 1x26 }
    promql_expr_test:
      - { eval_time: 3m, expr: *firing, exp_samples: [] }
      - { eval_time: 7m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppicePagerCrashing"}', value: 1 }] }
      - { eval_time: 25m, expr: *firing, exp_samples: [] }

  - name: a disk reader that breaks its protocol shows for a while, and one that times out never
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_worker_disk_reader_failures_total{cause="timeout"}', values: 0 1x30 }
      - { series: 'coppice_worker_disk_reader_failures_total{cause="protocol"}', values: 0x4 1x26 }
    promql_expr_test:
      - { eval_time: 3m, expr: *firing, exp_samples: [] }
      - { eval_time: 7m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceDiskReaderMisbehaving"}', value: 1 }] }
      - { eval_time: 25m, expr: *firing, exp_samples: [] }

  - name: a short stall passes
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_worker_stalled_sandboxes', values: 0 3 0 0 3x10 }
    promql_expr_test:
      - { eval_time: 1m, expr: *firing, exp_samples: [] }
      - { eval_time: 7m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceSandboxesStalled"}', value: 1 }] }

  - name: one failed suspend shows for a while, and a declined one never
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_worker_operations_total{operation="suspend", outcome="failed"}', values: 0x9 1x30 }
      - { series: 'coppice_worker_operations_total{operation="suspend", outcome="declined"}', values: 0+1x40 }
      - { series: 'coppice_worker_operations_total{operation="start", outcome="failed"}', values: 0+1x40 }
    promql_expr_test:
      - { eval_time: 9m, expr: *firing, exp_samples: [] }
      - { eval_time: 11m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceSnapshotsFailing"}', value: 1 }] }
      - { eval_time: 30m, expr: *firing, exp_samples: [] }

  - name: collection may fail while some rounds end well
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_collection_rounds_total{outcome="ok"}', values: 0x9 1x80 }
      - { series: 'coppice_collection_rounds_total{outcome="failed"}', values: 0+0.1x90 }
    promql_expr_test:
      - { eval_time: 60m, expr: *firing, exp_samples: [] }
      - { eval_time: 80m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceCollectionFailing"}', value: 1 }] }

  - name: two backups may be missed, and a new leader may take a moment to find the newest
    interval: 1m
    input_series:
      - *leader
      - { series: coppice_backup_interval_seconds, values: 600x90 }
      - { series: coppice_backup_timestamp_seconds, values: 0x34 2100x9 0 2100x45 }
    promql_expr_test:
      - { eval_time: 34m, expr: *firing, exp_samples: [] }
      - { eval_time: 64m, expr: *firing, exp_samples: [] }
      - { eval_time: 85m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceBackupsStale"}', value: 1 }] }

  - name: a restore has a day to be checked
    interval: 1m
    input_series:
      - { series: 'coppice_raft_is_leader{job="coppice-scheduler"}', values: 1x1500 }
      - { series: coppice_collection_held, values: 1x1500 }
    promql_expr_test:
      - { eval_time: 23h, expr: *firing, exp_samples: [] }
      - { eval_time: 25h, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceCollectionHeld"}', value: 1 }] }

  - name: only Coppice's own jobs are watched
    interval: 1m
    input_series:
      - *leader
      - { series: 'up{job="coppice-gateway"}', values: 1 0 0 1x6 0x10 }
      - { series: 'up{job="other"}', values: 0x20 }
      - { series: 'process_open_fds{job="other"}', values: 99x20 }
      - { series: 'process_max_fds{job="other"}', values: 100x20 }
    promql_expr_test:
      - { eval_time: 2m, expr: *firing, exp_samples: [] }
      - { eval_time: 9m, expr: *firing, exp_samples: [] }
      - { eval_time: 16m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceNodeDown"}', value: 1 }] }

  - name: a disk runs low
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_disk_size_bytes', values: 100x20 }
      - { series: 'coppice_disk_free_bytes', values: 11x9 9x10 }
    promql_expr_test:
      - { eval_time: 9m, expr: *firing, exp_samples: [] }
      - { eval_time: 16m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceDiskLow"}', value: 1 }] }

  - name: memory runs low
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_memory_size_bytes', values: 100x30 }
      - { series: 'coppice_memory_free_bytes', values: 6x14 4x15 }
    promql_expr_test:
      - { eval_time: 14m, expr: *firing, exp_samples: [] }
      - { eval_time: 26m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceMemoryLow"}', value: 1 }] }

  - name: checkpoints may fail briefly, but not go on failing
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_checkpoints_failing', values: 0 2 2 0x6 1x10 0x5 }
    promql_expr_test:
      - { eval_time: 2m, expr: *firing, exp_samples: [] }
      - { eval_time: 16m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceCheckpointsFailing"}', value: 1 }] }
      - { eval_time: 23m, expr: *firing, exp_samples: [] }

  - name: lasting pressure and steady evictions count, and one spell or a shutdown does not
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_worker_memory_pressure{instance="stuck"}', values: 0x19 1x20 }
      - { series: 'coppice_worker_evictions_total{instance="churning", cause="memory"}', values: 0x19 1+1x20 }
      - { series: 'coppice_worker_memory_pressure{instance="brief"}', values: 0 2 0x38 }
      - { series: 'coppice_worker_evictions_total{instance="brief", cause="memory"}', values: 0 3x39 }
      - { series: 'coppice_worker_evictions_total{instance="brief", cause="shutdown"}', values: 0+5x40 }
    promql_expr_test:
      - { eval_time: 12m, expr: *firing, exp_samples: [] }
      - { eval_time: 35m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceMemoryPressure"}', value: 2 }] }

  - name: one kill for memory shows for a while
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_worker_oom_kills_total', values: 0x4 1x30 }
    promql_expr_test:
      - { eval_time: 4m, expr: *firing, exp_samples: [] }
      - { eval_time: 6m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceSandboxOutOfMemory"}', value: 1 }] }
      - { eval_time: 25m, expr: *firing, exp_samples: [] }

  - name: a journal may fill between writes, but not keep growing
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_journal_backlog_bytes{journal="events"}', values: 4000000x14 20000000x15 }
    promql_expr_test:
      - { eval_time: 14m, expr: *firing, exp_samples: [] }
      - { eval_time: 27m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceJournalBacklog"}', value: 1 }] }

  - name: a webhook's retries are no alarm, and giving up is
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_webhook_attempts_total{outcome="failed"}', values: 0+10x20 }
      - { series: 'coppice_webhook_attempts_total{outcome="abandoned"}', values: 0x9 1x10 }
    promql_expr_test:
      - { eval_time: 9m, expr: *firing, exp_samples: [] }
      - { eval_time: 12m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceWebhookEventsAbandoned"}', value: 1 }] }

  - name: a mount may wait briefly, and its server may be upgraded but not crash
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_worker_stalled_volume_mounts', values: 0 1 0 0 2x4 0x20 }
      - { series: 'coppice_worker_volume_server_restarts_total{cause="upgrade"}', values: 0 1x28 }
      - { series: 'coppice_worker_volume_server_restarts_total{cause="crash"}', values: 0x14 1x14 }
    promql_expr_test:
      - { eval_time: 2m, expr: *firing, exp_samples: [] }
      - { eval_time: 7m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceVolumesStalled"}', value: 1 }] }
      - { eval_time: 17m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceVolumeServerCrashing"}', value: 1 }] }

  - name: collection may skip volumes for a few rounds, but not for hours
    interval: 1m
    input_series:
      - { series: 'coppice_raft_is_leader{job="coppice-scheduler"}', values: 1x130 }
      - { series: 'coppice_collection_skipped_volumes', values: 1x130 }
    promql_expr_test:
      - { eval_time: 60m, expr: *firing, exp_samples: [] }
      - { eval_time: 125m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceVolumesNotCollected"}', value: 1 }] }

  - name: descriptors run low
    interval: 1m
    input_series:
      - *leader
      - { series: 'process_max_fds{job="coppice-worker"}', values: 100x20 }
      - { series: 'process_open_fds{job="coppice-worker"}', values: 70x9 90x10 }
    promql_expr_test:
      - { eval_time: 9m, expr: *firing, exp_samples: [] }
      - { eval_time: 16m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceDescriptorsLow"}', value: 1 }] }

  - name: of two certificates that last an hour, one is renewed
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_certificate_issue_timestamp_seconds{instance="a"}', values: 0x19 1200x20 }
      - { series: 'coppice_certificate_expiry_timestamp_seconds{instance="a"}', values: 3600x19 4800x20 }
      - { series: 'coppice_certificate_issue_timestamp_seconds{instance="b"}', values: 0x40 }
      - { series: 'coppice_certificate_expiry_timestamp_seconds{instance="b"}', values: 3600x40 }
    promql_expr_test:
      - { eval_time: 29m, expr: *firing, exp_samples: [] }
      - { eval_time: 39m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppiceCertificateNotRenewed"}', value: 1 }] }

  - name: the API's certificate comes within two weeks of its end
    interval: 1m
    input_series:
      - *leader
      - { series: 'coppice_public_certificate_expiry_timestamp_seconds', values: 1210200x20 }
    promql_expr_test:
      - { eval_time: 9m, expr: *firing, exp_samples: [] }
      - { eval_time: 17m, expr: *firing, exp_samples: [{ labels: '{alertname="CoppicePublicCertificateEnding"}', value: 1 }] }
