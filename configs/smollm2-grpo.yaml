# SmolLM2-135M-Instruct learns from two rules to give the right count in a few words, on a laptop's CPU.
# First write the prompts: python examples/orders.py
output_dir: runs/grpo
steps: 16
precision: fp32
cpu_devices: 2
model:
  from_pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
objective:
  name: grpo
  reward: ["examples/orders.py:right_count", "examples/orders.py:brief"]
  group: 8
  max_tokens: 12
data:
  files: [runs/orders/prompts.jsonl]
  batch_documents: 4
eval:
  files: [runs/orders/prompts-held-out.jsonl]
  every: 8
optimizer: {lr: 5e-4, min_lr: 1e-4, warmup_steps: 2}
buckets:
  - {max_len: 160, dp: 2}
