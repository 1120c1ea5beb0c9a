# Four nodes of eight H100s, with NVLink inside and one 400 Gbit/s card for each GPU.
nodes:
  - gpu: H100
    gpus: 8
    count: 4               # or name them, for the hostfile: hosts: [10.0.0.1, 10.0.0.2, 10.0.0.3, 10.0.0.4]
    memory: 79 GiB         # of one GPU, as CUDA reports it
    within: 450 GB/s       # what one GPU receives from the others in its node
    between: 3200 Gbit/s   # what the whole node receives from other nodes
    price_per_hour: 24     # for a node; an example, so put in your own
