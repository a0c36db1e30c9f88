# Sorts doctor-patient dialogues, of very uneven lengths, into 20 sections of a clinical note.
task: text-classification
model: google/bert_uncased_L-2_H-128_A-2
data:
  files:
    train: ${DATA_DIR}/mts_dialog/train.csv
    validation: ${DATA_DIR}/mts_dialog/validation.csv
    test: ${DATA_DIR}/mts_dialog/test.csv
  max_length: 128
training:
  num_train_epochs: 6
  learning_rate: 5e-4
parameters:
  training.batch_size: [32, 64]
memory:
  limit: 130MB
  min_batch_size: 4
