# SmolLM2-135M-Instruct learns from preferences to read a count from an order, on a laptop's CPU.
# First write the pairs: python examples/orders.py
output_dir: runs/dpo
steps: 10
precision: fp32
cpu_devices: 2
model:
  from_pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
objective: {name: dpo, beta: 0.3}
data:
  files: [runs/orders/pairs.jsonl]
  batch_documents: 8
eval:
  files: [runs/orders/pairs-held-out.jsonl]
optimizer: {lr: 5e-4, min_lr: 1e-4, warmup_steps: 2}
buckets:
  - {max_len: 160, row_tokens: 416, dp: 2}   # one row for each device holds most batches
