# Begins a search from what you already know, and ends it once it stops gaining. It needs no data files.
task: text-classification
model: google/bert_uncased_L-2_H-128_A-2
data:
  loader: support_tickets:load
  max_length: 48
training:
  num_train_epochs: 3
parameters:  # With no idea of the space, write `parameters: auto`.
  training.learning_rate: {min: 1e-4, max: 3e-2, log: true, guess: 3e-3}
  model.lora.rank: [4, 8, 16]
  model.lora.alpha: {from: model.lora.rank, times: 2}
search:
  start_with:
    - {training.learning_rate: 1e-3, model.lora.rank: 8}
  reuse: true  # A second run keeps the results of the first, and searches on from there.
  patience: 4
  max_device_hours: 0.5
output_dir: ../sweeps
