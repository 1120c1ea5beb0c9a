# QLoRA on Llama 3 8B, on one GPU, with rows of 4K. The weights here are random: to tune the real ones, put
# `from_pretrained: meta-llama/Meta-Llama-3-8B-Instruct` in place of the preset.
output_dir: runs/llama3-8b-qlora
steps: 1000
model:
  preset: llama3-8b
  quantize: nf4
  lora: {rank: 16}
data:
  files: [data/chats/*.jsonl]
  tokenizer: meta-llama/Meta-Llama-3-8B-Instruct
  batch_documents: 32
optimizer:
  lr: 1e-4
  warmup_steps: 30
buckets:
  - {max_len: 4096, remat: full}
