task: text-classification
model: ./model
data: {files: train.jsonl, validation_fraction: 0.25}
training: {num_train_epochs: 3, batch_size: 8, optim: sgd}
parameters:
  training.learning_rate: {min: 0.003, max: 0.3, log: true}
metric: loss
search: {method: random, max_trials: 4}
scheduler: asha
resources: {gpus: 0, max_concurrent: 1}
recovery: {checkpoint_seconds: 0}
