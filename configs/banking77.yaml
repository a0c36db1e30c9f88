# Intent classification on Banking77 (Casanueva et al., 2020), under a limit that splits every batch.
# DATA_DIR is the folder that holds banking77/train.csv and banking77/test.csv.
name: banking77
task: text-classification
model: google/bert_uncased_L-2_H-128_A-2
data:
  files:
    train: ${DATA_DIR}/banking77/train.csv
    test: ${DATA_DIR}/banking77/test.csv
  columns: {label: category}
  max_length: 64
training:
  num_train_epochs: 8
  warmup_steps: 0.05
parameters:
  training.learning_rate: [1e-3, 3e-4]
  training.batch_size: [32, 64]
scheduler: asha
memory:
  limit: 105MB
  min_batch_size: 4
output_dir: ../sweeps
