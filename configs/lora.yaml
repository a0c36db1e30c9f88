# Sweeps LoRA's rank and alpha on 77 banking intents. The winner is saved merged.
task: text-classification
model: google/bert_uncased_L-2_H-128_A-2
data:
  files:
    train: ${DATA_DIR}/banking77/train.csv
    test: ${DATA_DIR}/banking77/test.csv
  columns: {label: category}
  max_rows: 6400
  max_length: 48
training:
  num_train_epochs: 1
  learning_rate: 2e-3
  batch_size: 32
parameters:
  model.lora.rank: [4, 16]
  model.lora.alpha: [8, 16]
memory:
  limit: 35MB
  min_batch_size: 4
