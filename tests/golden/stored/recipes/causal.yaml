sources:
  web: {path: [../web/00.jsonl, ../web/01.jsonl]}
task: {name: causal, tokenizer: ../tokenizers/bos.json, max_length: 32}
shuffle: 50
