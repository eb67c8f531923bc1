# The image has lazydata's model-written sample beside this file. The tokenizer comes from the Hub.
sources:
  sample: {path: sample.jsonl}
task: {name: sop, tokenizer: google-bert/bert-base-uncased, max_length: 64}
shuffle: 200
