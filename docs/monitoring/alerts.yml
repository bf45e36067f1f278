# Prometheus alerts for ginshield. They need a scrape interval of 30 seconds or less.
groups:
  - name: ginshield
    rules:
      # The average also catches a component that keeps failing and recovering.
      - alert: GinshieldDegraded
        expr: avg by (job, instance, component) (avg_over_time(ginshield_degraded[2m])) > 0.5
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.component }} on {{ $labels.instance }} is working without its server"
          description: The instance's log has the cause. Check Redis or memcached, and the way to it.

      - alert: GinshieldRequestsShed
        expr: sum by (job) (rate(ginshield_requests_shed_total[2m])) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.job }} is overloaded, and answers some requests with 503"
          description: Find what has become slow, limit the callers, or add capacity.

      - alert: GinshieldLoadsShed
        expr: sum by (job, lookup) (rate(ginshield_cache_loads_total{result="shed"}[2m])) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Reads of {{ $labels.lookup }} are failing with ErrOverloaded"
          description: Misses come faster than the database answers. Look for slow loads, or a rise in misses.

      # It waits longer than its window, so that one burst of errors does not fire it.
      - alert: GinshieldLoadsFailing
        expr: |
          sum by (job, lookup) (rate(ginshield_cache_loads_total{result="failed"}[5m]))
            / sum by (job, lookup) (rate(ginshield_cache_loads_total{result="ran"}[5m])) > 0.05
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of the loads of {{ $labels.lookup }} are failing"
          description: The callers get the errors. Check the database, and the last deploy or migration.

      # Only a sample of the hits is checked, so one difference is enough.
      - alert: GinshieldCachedAnswerDiffered
        expr: sum by (job, lookup) (increase(ginshield_cache_checks_total{result="differed"}[1h])) > 0
        labels:
          severity: warning
        annotations:
          summary: "A cached answer of {{ $labels.lookup }} differed from the database"
          description: The log names the tables. Find what writes to them without the cache seeing it.

      # Every instance reports the same failures.
      - alert: GinshieldBlocklistFetchFailing
        expr: max by (job, source) (ginshield_bans_fetch_failures) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The blocklist {{ $labels.source }} cannot be fetched"
          description: The last good list, if any, stays in force. The log has the cause.
