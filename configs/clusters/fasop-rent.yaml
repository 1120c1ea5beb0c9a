# The nodes that FASOP weighs for price (Hwang et al., HPDC 2024), with its figures: 80 clusters under --sweep.
nodes:
  - {gpu: A100, gpus: 8, count: 8, memory: 39.59 GiB, memory_bandwidth: 1555 GB/s,
     within: 1840 Gbit/s, between: 400 Gbit/s, price_per_hour: 32.7726}
  - {gpu: A10, gpus: 8, count: 8, within: 252 Gbit/s, between: 100 Gbit/s, price_per_hour: 9.773}
