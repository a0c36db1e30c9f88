# Embeds German and English sentences so that each finds its translation.
task: dual-encoder
model: google/bert_uncased_L-2_H-128_A-2
data:
  files:
    train: ${DATA_DIR}/tatoeba_de_en/train.jsonl
    validation: ${DATA_DIR}/tatoeba_de_en/validation.jsonl
    test: ${DATA_DIR}/tatoeba_de_en/test.jsonl
  columns: {text: de, text_pair: en}
  max_length: 32
training:
  num_train_epochs: 1
  learning_rate: 2e-3
  batch_size: 64
parameters:
  training.margin: [0, 0.3]
metric: recall@10
memory:
  limit: 120MB
  min_batch_size: 4
