# FASOP's BERT-Large case, with sequences of 512 tokens; see gpt2-xl.yaml. FASOP gives it 3 A10 nodes, not 7.
stack:
  model: bert
  batch: 256
  steps: 12500000
  passed: 1.049 MB
  tied_weights: 31254528
  layers:
    - weights: 31778816
      kept_by_each: 0.524 MB
      scale: {A10: {4: 1}, A100: {4: 1, 8: 1.385, 16: 2.200765, 32: 3.444197}}
    - count: 24
      weights: 12596224
      kept: 33.55 MB
      kept_by_each: 5.243 MB
      scale: {A10: {4: 1}, A100: {4: 1, 8: 1.236, 16: 2.04763}}
    - {kept: 62.51 MB, kept_by_each: 2.097 MB}
