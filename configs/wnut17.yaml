# Finds named entities in tweets and comments.
task: token-classification
model: google/bert_uncased_L-2_H-128_A-2
data:
  files:
    train: ${DATA_DIR}/wnut17/train.jsonl
    validation: ${DATA_DIR}/wnut17/validation.jsonl
    test: ${DATA_DIR}/wnut17/test.jsonl
  columns: {tags: ner_tags}
training:
  num_train_epochs: 3
  batch_size: 32
parameters:
  training.learning_rate: [5e-4, 1e-3]
memory:
  limit: 110MB
  min_batch_size: 4
