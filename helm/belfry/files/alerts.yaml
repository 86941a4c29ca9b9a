# Prometheus rules, for jobs whose names start with "belfry": one for members, and one for nodes.
# The chart narrows that selector to its release.
groups:
  - name: belfry-control-plane
    rules:
      - alert: BelfryNoLeader
        expr: max by (namespace, job) (belfry_raft_is_leader{job=~"belfry.*"}) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The control plane has no leader.
          description: Nodes go on serving, but no tenant changes and no worker moves. Start the missing members.
      - alert: BelfryMemberMissing
        expr: >-
          sum by (namespace, job) (belfry_raft_has_leader{job=~"belfry.*"})
          < max by (namespace, job) (belfry_raft_voters{job=~"belfry.*"})
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A member is down or cut off.
          description: Only {{ $value }} members know a leader. Restart or replace the rest.
      - alert: BelfryMemberLagging
        expr: belfry_raft_lag_entries{job=~"belfry.*"} > 1000
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Member {{ $labels.seat }} is falling behind.
          description: It lacks {{ $value }} log entries. Check its disk and its network.
      - alert: BelfryFrequentElections
        expr: max by (namespace, job) (changes(belfry_raft_is_leader{job=~"belfry.*"}[30m])) > 6
        labels: { severity: warning }
        annotations:
          summary: The leader keeps changing.
          description: Look for a slow disk, a starved CPU, or over 200 ms between members.
      - alert: BelfryNoNodes
        expr: max by (namespace, job) (belfry_nodes_up{job=~"belfry.*"}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No node is up.
          description: The control plane knows no node that takes clients. Read the nodes' logs.
      - alert: BelfryWorkersKeepMoving
        expr: sum by (namespace, job) (increase(belfry_worker_moves_total{job=~"belfry.*", cause="node_down"}[10m])) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Nodes with workers keep being declared down.
          description: Look for nodes that crash, or that miss heartbeats for lack of CPU.
  - name: belfry-data-plane
    rules:
      - alert: BelfryScrapeFailing
        expr: up{job=~"belfry.*"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} gives no metrics."
          description: It is down, or refuses the token.
      # The other critical alerts read Belfry's own series, which are gone by then.
      - alert: BelfryDown
        expr: max by (namespace, job) (up{job=~"belfry.*"}) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No process of {{ $labels.job }} gives metrics.
          description: All of them are down, or refuse the token. Read their logs.
      - alert: BelfryNodeCutOff
        expr: belfry_control_plane_connected{job=~"belfry.*"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.id }} has no session with the control plane."
          description: It serves only the tenants that it has loaded, as they were.
      - alert: BelfryPeersUnlinked
        expr: belfry_peers_linked{job=~"belfry.*"} < belfry_peers{job=~"belfry.*"}
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.id }} cannot reach every other node."
          description: Its clients do not hear those of the others. Its log names the peer and the cause.
      - alert: BelfryGapNotices
        expr: sum by (namespace, job, cause) (rate(belfry_gap_notices_total{job=~"belfry.*"}[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Channels keep missing messages.
          description: They are made to rejoin, with the cause {{ $labels.cause }}. The logs name the tenants.
      - alert: BelfryMemoryBudgetLow
        expr: belfry_buffered_bytes{job=~"belfry.*"} / belfry_memory_budget_bytes{job=~"belfry.*"} > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.id }} has used {{ $value | humanizePercentage }} of its memory budget."
          description: Add nodes, or raise --memory-budget-mb.
      - alert: BelfryTaskPanicked
        expr: increase(belfry_task_panics_total{job=~"belfry.*"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: A task of {{ $labels.instance }} has panicked.
          description: Its work has started again, but this is a bug. Report the log line "a task has panicked".
  - name: belfry-databases
    rules:
      - alert: BelfryWorkerFailing
        expr: belfry_worker_failing{job=~"belfry.*"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.kind }} worker of {{ $labels.tenant }} cannot stream from its database.
          description: The log of {{ $labels.id }} has the cause and the fix.
      - alert: BelfrySlotLagging
        expr: belfry_slot_lag_bytes{job=~"belfry.*"} > 256 * 1024 * 1024
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.kind }} slot of {{ $labels.tenant }} is {{ $value | humanize1024 }}B behind.
          description: Its clients get events late. Look for slow policies, slow readers or a bulk write.
      - alert: BelfrySlotRetainsWal
        expr: belfry_slot_retained_bytes{job=~"belfry.*"} > 1024 * 1024 * 1024
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.kind }} slot of {{ $labels.tenant }} holds {{ $value | humanize1024 }}B of WAL.
          description: Postgres gives it up at max_slot_wal_keep_size. Look for a write transaction that stays open.
      - alert: BelfrySlowPolicies
        expr: >-
          histogram_quantile(0.95, sum by (namespace, job, tenant, le)
          (rate(realtime_tenants_read_authorization_check_bucket{job=~"belfry.*"}[5m]))) > 1000
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Private joins of {{ $labels.tenant }} wait over a second for their policies.
          description: Index what the policies on realtime.messages read, or raise db_pool.
