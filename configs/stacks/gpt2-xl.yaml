# FASOP's GPT-2 XL case (Hwang et al., HPDC 2024), for Megatron-LM in 16 bits with sequences of 1,024 tokens.
#   hotspa plan --config configs/stacks/gpt2-xl.yaml --cluster configs/clusters/fasop-mixed.yaml --profile CSV
# With s tokens, hidden size h and a heads, a layer keeps 24sh + 5as^2 bytes that tensor shards split and 10sh that
# each has (Korthikanti et al., 2022). The scales are FASOP's figures.
stack:
  model: gpt2XL
  batch: 64
  steps: 12500000
  passed: 3.277 MB
  tied_weights: 80411200
  layers:
    - {weights: 82049600, kept_by_each: 1.638 MB, scale: {A100: {64: 1}}}
    - {count: 48, weights: 30740800, kept: 123.2 MB, kept_by_each: 16.38 MB}
    - {kept: 205.9 MB, kept_by_each: 6.554 MB, scale: {A100: {64: 1}}}
