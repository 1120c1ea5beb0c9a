# WarpDrive's setting, on 8 GPUs of 80 GB: Pythia-6.9B in two stages, in fp16, on a mixture of OIG's files.
# It starts from random weights. To fine-tune the published ones, add:
#   'model={from_pretrained: EleutherAI/pythia-6.9b-deduped}' optimizer.lr=1e-5
output_dir: runs/pythia-6.9b-warpdrive
steps: 10000
precision: fp16
model:
  preset: pythia-6.9b
data:
  files:
    - {path: data/OIG/unified_chip2.jsonl, weight: 0.1}
    - {path: data/OIG/unified_conv_finqa.jsonl, weight: 0.1}
  text_key: text
  tokenizer: EleutherAI/pythia-70m  # every Pythia has the same
  batch_tokens: 131072
optimizer:
  lr: 1.2e-4
  warmup_steps: 10
buckets:
  - {max_len: 2048, pp: 2}
