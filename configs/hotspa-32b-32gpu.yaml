# HotSPa's setting for 32b on 32 GPUs of 80 GB, 8 a host. For CommonCrawl it leaves out the 8K bucket.
output_dir: runs/hotspa-32b-32gpu
steps: 1000
precision: bf16
model:
  preset: hotspa-32b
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
  - {max_len: 4096, dp: 4, tp: 2, pp: 4}
  - {max_len: 8192, dp: 4, tp: 4, pp: 2}
  - {max_len: 16384, dp: 2, tp: 8, pp: 2}
  - {max_len: 32768, dp: 1, tp: 16, pp: 2}
