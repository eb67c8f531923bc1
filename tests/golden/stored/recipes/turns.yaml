sources:
  wiki: {path: ../wiki.jsonl, weight: 3}
  squad:
    path: ../squad.json
    format: squad
    weight: 1
    task: {name: qa, tokenizer: ../tokenizers/wordpiece.json, max_length: 64, step: 16, max_question: 12}
task: {name: mlm, tokenizer: ../tokenizers/wordpiece.json, max_length: 32, whole_word: false}
mix: {by: tokens, schedule: {6_000: {wiki: 1, squad: 2}}}
shuffle: 20
