# What llama_hot_switch.sh and llama_static_parallel.sh share. They fill in the rest from their arguments.
precision: bf16
dispatch: by_length        # as in HotSPa: each document in the smallest bucket that fits it
model:
  vocab_size: 50304        # GPT-2's 50,257 tokens, rounded up to a multiple of 128
data:
  overlong: truncate
  shuffle: false
optimizer:                 # plain Adam at a constant rate, as in HotSPa
  lr: 1e-5
  schedule: constant
  betas: [0.9, 0.999]
  weight_decay: 0
  clip_norm: null
