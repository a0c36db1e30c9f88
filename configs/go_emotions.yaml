# Gives each Reddit comment one or more of 28 emotions, most of which are rare.
task: multi-label-classification
model: google/bert_uncased_L-2_H-128_A-2
data:
  files:
    train: ${DATA_DIR}/go_emotions/train.csv
    validation: ${DATA_DIR}/go_emotions/validation.csv
    test: ${DATA_DIR}/go_emotions/test.csv
  max_length: 64
training:
  num_train_epochs: 3
  batch_size: 64
  learning_rate: 1e-3
parameters:
  training.class_weights: [null, balanced]
  data.threshold: [0.3, 0.8]
memory:
  limit: 105MB
  min_batch_size: 4
