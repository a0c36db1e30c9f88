# A sweep that shows the three things that memory can do to a trial, on any machine's CPU.
name: quickstart
task: text-classification
model: google/bert_uncased_L-2_H-128_A-2
data:
  loader: support_tickets:load
training:
  num_train_epochs: 3
  learning_rate: 1e-3
parameters:
  data.max_length: [12, 48, 512]  # at 512, the few long tickets let too few rows fit
  training.batch_size: [16, 128]
memory:
  limit: 110MB  # stands in for a small GPU
  min_batch_size: 8
resources:
  gpus: 0  # the limit is set for the CPU's count of tensors; CUDA's own buffers would use it up
output_dir: ../sweeps
