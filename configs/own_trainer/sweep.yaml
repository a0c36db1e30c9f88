# A researcher's own script as a sweep. A batch of 128 pairs does not fit in the limit, and is split exactly.
name: own-trainer
task: train_sweep:build
data:
  files:
    train: ${DATA_DIR}/tatoeba_de_en/train.jsonl
    validation: ${DATA_DIR}/tatoeba_de_en/validation.jsonl
    test: ${DATA_DIR}/tatoeba_de_en/test.jsonl
training:
  num_train_epochs: 2
parameters:
  training.learning_rate: [0.03, 0.1]
  margin: [0, 0.2]
metric: {name: recall@10, goal: maximize}
memory:
  limit: 20MB
  min_batch_size: 8
