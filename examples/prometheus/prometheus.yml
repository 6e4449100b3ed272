# Scrapes `tipguard serve` on its default port:
#   prometheus --config.file=examples/prometheus/prometheus.yml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: tipguard
    # If the server has an API key:
    # authorization:
    #   credentials_file: /etc/prometheus/tipguard.key
    static_configs:
      - targets: ["127.0.0.1:8000"]
