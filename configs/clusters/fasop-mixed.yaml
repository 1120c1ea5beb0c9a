# The mixed cluster of FASOP's GPT-2 XL and T5 cases (Hwang et al., HPDC 2024), with its figures.
nodes:
  - {gpu: A100, gpus: 4, count: 1, memory: 39.59 GiB, memory_bandwidth: 1555 GB/s,
     within: 1840 Gbit/s, between: 40 Gbit/s, price_per_hour: 32.7726}
  - {gpu: A10, gpus: 4, count: 7, within: 128 Gbit/s, between: 40 Gbit/s, price_per_hour: 8.144}
