# Nodes like HotSPa's (Ge et al., SOSP 2024): eight A800s each. The price is an example.
nodes:
  - {gpu: A800, gpus: 8, count: 4, within: 200 GB/s, between: 200 GB/s, price_per_hour: 12}
