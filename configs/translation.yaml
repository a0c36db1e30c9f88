# Teaches T5 to translate from German to English. Few rows are used, so that a CPU can run it.
task: seq2seq
model:
  name: google-t5/t5-small
  lora: {rank: 8, alpha: 32}
  generation: {num_beams: 1}
data:
  files: ${DATA_DIR}/tatoeba_de_en/train.jsonl
  columns: {text: de, target: en}
  prefix: "translate German to English: "
  validation_fraction: 0.01
  max_rows: 480
  max_length: 32
  max_target_length: 24
training:
  num_train_epochs: 1
  batch_size: 16
parameters:
  training.learning_rate: [1e-3, 3e-3]
metric: chrf
memory:
  limit: 450MB
