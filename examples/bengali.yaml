# sahajBERT's pretraining mix, streamed from the Hugging Face Hub. FineWeb-2 stands in for OSCAR.
#
#   lazydata bench examples/bengali.yaml
#   loader = lazydata.load("examples/bengali.yaml").batches(32, seed=0)
sources:
  wiki: {path: wikimedia/wikipedia, config: 20231101.bn, weight: 0.23}
  web: {path: HuggingFaceFW/fineweb-2, config: ben_Beng, weight: 0.77}
task: {name: sop, tokenizer: google-bert/bert-base-multilingual-cased, max_length: 512}
shuffle: 10000
