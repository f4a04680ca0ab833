# Prometheus rules for the jobs coppice-scheduler, coppice-worker and coppice-gateway.
# `runbook` is a place in Coppice's manual.
groups:
  - name: coppice-fleet
    rules:
      - alert: CoppiceNoLeader
        expr: absent(coppice_raft_is_leader{job="coppice-scheduler"} == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The schedulers have no leader, so no sandbox can be created, suspended or resumed.
          runbook: docs/runbook.md#lost-quorum

      - alert: CoppiceSchedulerMissing
        expr: max(coppice_raft_voters - coppice_raft_voters_answering) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} schedulers are not answering the leader."
          runbook: docs/runbook.md#lost-quorum

      - alert: CoppiceSlowCommits
        expr: |
          histogram_quantile(0.99, sum by (le) (rate(coppice_phase_duration_seconds_bucket{phase="commit"}[5m]))) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The p99 latency of Raft commits is {{ $value | humanizeDuration }}.
          runbook: docs/monitoring.md#alerts

      - alert: CoppiceWorkerUnreachable
        expr: max(coppice_workers{condition="unreachable"}) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value }} workers are not answering the leader. `coppice cluster status` lists them."
          runbook: docs/runbook.md#lost-worker

      - alert: CoppiceFleetNearlyFull
        expr: |
          max(coppice_fleet_memory_bytes{kind="reserved"}) / max(coppice_fleet_memory_bytes{kind="offered"}) > 0.9
          or max(coppice_fleet_disk_bytes{kind="reserved"}) / max(coppice_fleet_disk_bytes{kind="offered"}) > 0.9
          or max(coppice_fleet_vcpus{kind="reserved"}) / max(coppice_fleet_vcpus{kind="offered"}) > 0.9
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Sandboxes have reserved {{ $value | humanizePercentage }} of the fleet's memory, disk or vCPU capacity.
          runbook: docs/monitoring.md#alerts

      - alert: CoppiceApiErrors
        expr: |
          sum(rate(coppice_gateway_requests_total{status=~"5..", route!~"port|/healthz|/readyz"}[5m]))
          / sum(rate(coppice_gateway_requests_total{route!~"port|/healthz|/readyz"}[5m])) > 0.05
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of API requests are failing."
          runbook: docs/monitoring.md#alerts

  - name: coppice-store
    rules:
      - alert: CoppiceStoreFailing
        expr: |
          sum by (job, instance) (rate(coppice_store_requests_total{outcome="failed"}[5m]))
            / sum by (job, instance) (rate(coppice_store_requests_total[5m])) > 0.25
          or sum by (job, instance) (rate(coppice_pager_store_requests_total{outcome="failed"}[5m]))
            / sum by (job, instance) (rate(coppice_pager_store_requests_total[5m])) > 0.25
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests from {{ $labels.instance }} to the bucket are failing."
          runbook: docs/runbook.md#bucket-outage

      - alert: CoppiceSandboxesStalled
        expr: coppice_worker_stalled_sandboxes > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: On {{ $labels.instance }}, {{ $value }} sandboxes are stalled waiting for the bucket.
          runbook: docs/runbook.md#bucket-outage

      - alert: CoppiceVolumesStalled
        expr: coppice_worker_stalled_volume_mounts > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: On {{ $labels.instance }}, {{ $value }} mounts of volumes are waiting for the bucket or the leader.
          runbook: docs/runbook.md#bucket-outage

      - alert: CoppiceVolumeServerCrashing
        expr: increase(coppice_worker_volume_server_restarts_total{cause="crash"}[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: The volume server on {{ $labels.instance }} has died, with the changes that it had not committed.
          runbook: docs/monitoring.md#alerts

      - alert: CoppiceVolumesNotCollected
        expr: max(coppice_collection_skipped_volumes) > 0
        for: 2h
        labels: { severity: warning }
        annotations:
          summary: Garbage collection has skipped volumes for two hours, so the bucket keeps growing.
          runbook: docs/monitoring.md#alerts

      - alert: CoppicePagerCrashing
        expr: sum by (job, instance) (increase(coppice_pager_restarts_total{cause!="upgrade"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: One of the pager's processes on {{ $labels.instance }} has died and been replaced.
          runbook: docs/monitoring.md#alerts

      # A corrupt filesystem may exhaust a reader's memory or time, but cannot make it misbehave.
      - alert: CoppiceDiskReaderMisbehaving
        expr: increase(coppice_worker_disk_reader_failures_total{cause="protocol"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: A process that reads stored disks on {{ $labels.instance }} broke its protocol, and was killed.
          runbook: docs/monitoring.md#alerts

      - alert: CoppiceSnapshotsFailing
        expr: |
          sum by (job, instance) (increase(coppice_worker_operations_total{operation=~"snapshot|suspend", outcome="failed"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A snapshot or a suspend has failed on {{ $labels.instance }}. Its log says why.
          runbook: docs/runbook.md#bucket-outage

      - alert: CoppiceCheckpointsFailing
        expr: max(coppice_checkpoints_failing) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Checkpoints keep failing for {{ $value }} sandboxes. If their worker is lost, so is their work since the last checkpoint.
          runbook: docs/monitoring.md#alerts

      - alert: CoppiceJournalBacklog
        expr: max by (journal) (coppice_journal_backlog_bytes) > 16 * 1024 * 1024
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanize1024 }}B of {{ $labels.journal }} cannot be written to the bucket."
          runbook: docs/runbook.md#bucket-outage

      - alert: CoppiceWebhookEventsAbandoned
        expr: sum(increase(coppice_webhook_attempts_total{outcome="abandoned"}[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: A webhook's events have been abandoned after a day of retries.
          runbook: docs/monitoring.md#alerts

      - alert: CoppiceCollectionFailing
        expr: |
          sum(increase(coppice_collection_rounds_total{outcome="failed"}[1h])) > 2
          unless sum(increase(coppice_collection_rounds_total{outcome="ok"}[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: Garbage collection has not succeeded for an hour, so the bucket keeps growing.
          runbook: docs/runbook.md#bucket-outage

      - alert: CoppiceBackupsStale
        expr: max(time() - coppice_backup_timestamp_seconds) > 3 * max(coppice_backup_interval_seconds)
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: Three backups in a row have been missed, so a restore would lose more data than planned.
          runbook: docs/runbook.md#backups

      - alert: CoppiceCollectionHeld
        expr: max(coppice_collection_held) > 0
        for: 1d
        labels: { severity: warning }
        annotations:
          summary: Garbage collection has not been resumed since a restore, so the bucket keeps growing.
          runbook: docs/runbook.md#backups

  - name: coppice-nodes
    rules:
      - alert: CoppiceNodeDown
        expr: up{job=~"coppice-(scheduler|worker|gateway)"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} of {{ $labels.job }} does not answer scrapes."
          runbook: docs/monitoring.md#alerts

      - alert: CoppiceDiskLow
        expr: coppice_disk_free_bytes / coppice_disk_size_bytes < 0.1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} free space on its data directory's filesystem."
          runbook: docs/runbook.md#full-disk

      - alert: CoppiceMemoryLow
        expr: coppice_memory_free_bytes / coppice_memory_size_bytes < 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanizePercentage }} of its memory available."
          runbook: docs/monitoring.md#alerts

      # Evictions end each spell of pressure within seconds, so they are counted too.
      - alert: CoppiceMemoryPressure
        expr: |
          max by (job, instance) (coppice_worker_memory_pressure) > 0
          or sum by (job, instance) (increase(coppice_worker_evictions_total{cause="memory"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps running short of memory, and refuses or evicts sandboxes."
          runbook: docs/monitoring.md#alerts

      - alert: CoppiceSandboxOutOfMemory
        expr: increase(coppice_worker_oom_kills_total[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: On {{ $labels.instance }}, the kernel has killed a sandbox's VM for lack of memory.
          runbook: docs/monitoring.md#alerts

      - alert: CoppiceDescriptorsLow
        expr: process_open_fds{job=~"coppice-(scheduler|worker|gateway)"} / process_max_fds > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its file descriptor limit."
          runbook: docs/monitoring.md#alerts

      # A node renews after a third of its certificate's life.
      - alert: CoppiceCertificateNotRenewed
        expr: |
          (coppice_certificate_expiry_timestamp_seconds - time())
          / (coppice_certificate_expiry_timestamp_seconds - coppice_certificate_issue_timestamp_seconds) < 0.5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has not renewed its certificate, and will be locked out of the cluster when it expires."
          runbook: docs/runbook.md#key-rotation

      - alert: CoppicePublicCertificateEnding
        expr: coppice_public_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The API's TLS certificate on {{ $labels.instance }} expires in {{ $value | humanizeDuration }}.
          runbook: docs/runbook.md#key-rotation
