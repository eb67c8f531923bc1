version: 1
sources:
  wiki: {path: ../wiki.jsonl, weight: 0.23}
  web: {path: ../web, columns: [id, text], on_error: skip, max_errors: 5, weight: 0.77}
task: {name: sop, tokenizer: ../tokenizers/unigram.json, max_length: 48, keep: [id]}
shuffle: 60
