# FASOP's T5 case, with sequences of 512 tokens; see gpt2-xl.yaml.
stack:
  model: T5
  batch: 128
  steps: 12500000
  passed: 2.097 MB  # a decoder's stage passes on the encoder's output too
  tied_weights: 31254528
  layers:
    - &embedding
      weights: 31778816
      kept_by_each: 0.524 MB
      scale:
        A10: {2: 1.2, 4: 1.44, 8: 2.016, 16: 3.2256}
        A100: {2: 1.386, 4: 1.724184, 8: 2.337994, 16: 2.466583, 32: 3.374286}
    - count: 24  # the encoder
      weights: 23068672
      kept: 65.01 MB
      kept_by_each: 5.243 MB
      scale: {A10: {2: 1.14}, A100: {2: 1, 4: 1.173, 8: 1.746597}}
    - *embedding
    - count: 24  # the decoder
      weights: 39845888
      kept: 123.7 MB
      kept_by_each: 7.864 MB
      scale: {A10: {2: 1.094}, A100: {2: 1, 4: 1.142, 8: 1.921986}}
