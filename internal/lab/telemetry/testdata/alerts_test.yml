# Cases for `promtool test rules`. A series has one value a minute, unless its case has another interval.
rule_files:
  - ../../../../docs/monitoring/alerts.yml
evaluation_interval: 1m

tests:
  - name: a component is degraded on one instance for good, and on another most of the time
    interval: 30s
    input_series:
      - series: ginshield_degraded{job="shop", instance="a", component="cacheaside"}
        values: 0x9 1x12
      - series: ginshield_degraded{job="shop", instance="a", component="ratelimit"}
        values: 0x22
      - series: ginshield_degraded{job="shop", instance="b", component="ratelimit"}
        values: 1 1 1 0 1 1 1 0 1 1 1 0 1 1 1 0 1 1 1 0 1 1 1
    alert_rule_test:
      - eval_time: 10m
        alertname: GinshieldDegraded
        exp_alerts:
          - exp_labels: {severity: critical, job: shop, instance: a, component: cacheaside}
            exp_annotations:
              summary: cacheaside on a is working without its server
              description: The instance's log has the cause. Check Redis or memcached, and the way to it.
          - exp_labels: {severity: critical, job: shop, instance: b, component: ratelimit}
            exp_annotations:
              summary: ratelimit on b is working without its server
              description: The instance's log has the cause. Check Redis or memcached, and the way to it.

  - name: two instances shed requests
    interval: 1m
    input_series:
      - series: ginshield_requests_shed_total{job="shop", instance="a"}
        values: 0+100x10
      - series: ginshield_requests_shed_total{job="shop", instance="b"}
        values: 0+1x10
    alert_rule_test:
      - eval_time: 6m
        alertname: GinshieldRequestsShed
        exp_alerts:
          - exp_labels: {severity: critical, job: shop}
            exp_annotations:
              summary: shop is overloaded, and answers some requests with 503
              description: Find what has become slow, limit the callers, or add capacity.

  - name: the loads of one lookup are shed, and those of another fail
    interval: 1m
    input_series:
      - series: ginshield_cache_loads_total{job="shop", instance="a", lookup="products.id", result="ran"}
        values: 0+100x12
      - series: ginshield_cache_loads_total{job="shop", instance="a", lookup="products.id", result="shed"}
        values: 0+10x12
      - series: ginshield_cache_loads_total{job="shop", instance="a", lookup="shelf", result="ran"}
        values: 0+10x12
      - series: ginshield_cache_loads_total{job="shop", instance="a", lookup="shelf", result="failed"}
        values: 0+1x12
    alert_rule_test:
      - eval_time: 6m
        alertname: GinshieldLoadsShed
        exp_alerts:
          - exp_labels: {severity: critical, job: shop, lookup: products.id}
            exp_annotations:
              summary: Reads of products.id are failing with ErrOverloaded
              description: Misses come faster than the database answers. Look for slow loads, or a rise in misses.
      - eval_time: 11m
        alertname: GinshieldLoadsFailing
        exp_alerts:
          - exp_labels: {severity: critical, job: shop, lookup: shelf}
            exp_annotations:
              summary: 10% of the loads of shelf are failing
              description: The callers get the errors. Check the database, and the last deploy or migration.

  - name: one check differs, and an hour later that is over
    interval: 1m
    input_series:
      - series: ginshield_cache_checks_total{job="shop", instance="a", lookup="shelf", result="differed"}
        values: 0x4 1x65
    alert_rule_test:
      - eval_time: 5m
        alertname: GinshieldCachedAnswerDiffered
        exp_alerts:
          - exp_labels: {severity: warning, job: shop, lookup: shelf}
            exp_annotations:
              summary: A cached answer of shelf differed from the database
              description: The log names the tables. Find what writes to them without the cache seeing it.
      - eval_time: 66m
        alertname: GinshieldCachedAnswerDiffered
        exp_alerts: []

  - name: two instances report a list that keeps failing
    interval: 1m
    input_series:
      - series: ginshield_bans_fetch_failures{job="shop", instance="a", source="drop"}
        values: 1 2x1 3x3 4x7 5x15
      - series: ginshield_bans_fetch_failures{job="shop", instance="b", source="drop"}
        values: 1 2x1 3x3 4x7 5x15
    alert_rule_test:
      - eval_time: 30m
        alertname: GinshieldBlocklistFetchFailing
        exp_alerts:
          - exp_labels: {severity: warning, job: shop, source: drop}
            exp_annotations:
              summary: The blocklist drop cannot be fetched
              description: The last good list, if any, stays in force. The log has the cause.

  - name: nothing fires on a healthy fleet, on an idle one, or for trouble that passes
    interval: 1m
    input_series:
      # Busy, with a restart, and one failed load in a hundred.
      - series: ginshield_degraded{job="busy", instance="a", component="cacheaside"}
        values: 0x40
      - series: ginshield_cache_loads_total{job="busy", instance="a", lookup="shelf", result="ran"}
        values: 0+100x19 0+100x20
      - series: ginshield_cache_loads_total{job="busy", instance="a", lookup="shelf", result="failed"}
        values: 0+1x19 0+1x20
      - series: ginshield_cache_loads_total{job="busy", instance="a", lookup="shelf", result="shed"}
        values: 0x40
      - series: ginshield_cache_checks_total{job="busy", instance="a", lookup="shelf", result="ran"}
        values: 0+10x19 0+10x20
      - series: ginshield_cache_checks_total{job="busy", instance="a", lookup="shelf", result="differed"}
        values: 0x40
      - series: ginshield_bans_fetch_failures{job="busy", instance="a", source="drop"}
        values: 0x40
      # Idle, with counts from trouble long ago.
      - series: ginshield_requests_shed_total{job="idle", instance="a"}
        values: 7x40
      - series: ginshield_cache_loads_total{job="idle", instance="a", lookup="shelf", result="ran"}
        values: 7x40
      - series: ginshield_cache_loads_total{job="idle", instance="a", lookup="shelf", result="failed"}
        values: 7x40
      - series: ginshield_cache_loads_total{job="idle", instance="a", lookup="shelf", result="shed"}
        values: 7x40
      - series: ginshield_cache_checks_total{job="idle", instance="a", lookup="shelf", result="differed"}
        values: 7x40
      # A failover, an instance that closes its pool and stops, a burst, and a fetch that works at the fourth try.
      - series: ginshield_degraded{job="passing", instance="a", component="ratelimit"}
        values: 0x9 1 1 0x28
      - series: ginshield_degraded{job="passing", instance="b", component="cacheaside"}
        values: 0x9 1 stale
      - series: ginshield_requests_shed_total{job="passing", instance="a"}
        values: 0x9 500x30
      - series: ginshield_cache_loads_total{job="passing", instance="a", lookup="shelf", result="ran"}
        values: 0x9 500x30
      - series: ginshield_cache_loads_total{job="passing", instance="a", lookup="shelf", result="failed"}
        values: 0x9 500x30
      - series: ginshield_cache_loads_total{job="passing", instance="a", lookup="shelf", result="shed"}
        values: 0x9 500x30
      - series: ginshield_bans_fetch_failures{job="passing", instance="a", source="drop"}
        values: 0x9 1 2x1 3x3 0x23
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 40m
        exp_samples: []
