# Values for the chart prometheus-community/prometheus-adapter. These rules serve the two metrics that
# our chart's HorizontalPodAutoscalers ask for.
rules:
  custom:
    # Prometheus may have SGLang's names with an underscore for the colon. Several ranks of one
    # scheduler may each report its requests, and each priority a part of them, so the largest counts.
    - seriesQuery: '{__name__=~"sglang[:_]num_running_reqs", namespace!="", pod!=""}'
      resources:
        overrides: {namespace: {resource: namespace}, pod: {resource: pod}}
      name: {as: "sglang:num_running_reqs"}
      metricsQuery: >-
        sum by (<<.GroupBy>>) (max by (<<.GroupBy>>, dp_rank)
        ({__name__=~"sglang[:_]num_running_reqs", <<.LabelMatchers>>}))

    # SGLang's count leaves out the requests that a drafter drafts for.
    - seriesQuery: 'sglang_spec_drafter_requests{namespace!="", pod!=""}'
      resources:
        overrides: {namespace: {resource: namespace}, pod: {resource: pod}}
      name: {as: sglang_spec_drafter_requests}
      metricsQuery: sum by (<<.GroupBy>>) (sglang_spec_drafter_requests{<<.LabelMatchers>>})
