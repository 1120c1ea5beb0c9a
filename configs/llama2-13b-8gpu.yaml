# HotSPa's setting for 13b on 8 GPUs of 80 GB, 8 a host. For CommonCrawl it leaves out the 8K bucket.
output_dir: runs/llama2-13b-8gpu
steps: 1000
precision: bf16
model:
  preset: llama2-13b
  vocab_size: 50304  # GPT-2's tokens, as HotSPa uses
  max_position_embeddings: 32768
data:
  files: [data/*.jsonl]
  text_key: content
  tokenizer: openai-community/gpt2
  batch_documents: 512
optimizer:
  lr: 3e-4
  min_lr: 3e-5
  warmup_steps: 100
buckets:
  - {max_len: 4096, dp: 4, tp: 2, pp: 1}
  - {max_len: 8192, dp: 2, tp: 2, pp: 2}
  - {max_len: 16384, dp: 1, tp: 4, pp: 2}
  - {max_len: 32768, dp: 1, tp: 8, pp: 1}
