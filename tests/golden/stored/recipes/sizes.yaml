sources:
  few: {path: "../shards/0[0-2].parquet", columns: [id]}
  many: {path: ../numbers.parquet, dataset: numbers}
  again: {path: ../numbers.parquet, dataset: numbers}
  lines: {path: ../small.tsv.zst, columns: {text: label}, encoding: utf-8, weight: 700}
mix: {weights: size, temperature: 2, cap: 5000}
