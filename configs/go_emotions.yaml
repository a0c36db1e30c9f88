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
  warmup_steps: 0.1
parameters:
  training.class_weights: [null, balanced]
  # Weights raise every label's probability, so they need a higher threshold than the default of 0.5.
  data.threshold: {values: [0.8], when: {training.class_weights: balanced}}
metric: macro_f1
memory:
  limit: 105MB
  min_batch_size: 4
