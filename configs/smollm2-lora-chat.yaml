# SmolLM2-135M-Instruct learns to answer orders with JSON, through LoRA adapters, on a laptop's CPU. Short chats run
# data parallel and long ones in a pipeline. First write the chats: python examples/make_chats.py
output_dir: runs/lora-chat
steps: 12
precision: fp32
cpu_devices: 2
model:
  from_pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
data:
  files: [runs/chats/train.jsonl]
  batch_documents: 8
eval:
  files: [runs/chats/held-out.jsonl]
  every: 6
optimizer:
  lr: 1e-3
  min_lr: 2e-4
  warmup_steps: 2
dispatch: by_length
buckets:
  - {max_len: 80, dp: 2}
  - {max_len: 208, pp: 2}
